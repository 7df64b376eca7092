"""Runs a user's own llama-bench on the workload that `bench speed` times."""

import json
import os
import subprocess
from pathlib import Path

from glmchat.bench.speed import Speeds, Workload
from glmchat.errors import GlmchatError
from glmchat.textfiles import one_line


class LlamaBench:
    def __init__(self, program: Path, gguf: Path, workload: Workload) -> None:
        if not os.access(program, os.X_OK):
            raise GlmchatError(f"{program} is not a program. Give the path of llama-bench.")
        with gguf.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise GlmchatError(f"{gguf} is not a GGUF file. Convert the model for llama.cpp.")
        self._program, self._gguf, self._workload = program, gguf, workload

    def run(self, threads: int) -> Speeds:
        """Time it with flash attention off and on, and credit each phase with the better."""
        workload = self._workload
        flags = {
            "--model": self._gguf.absolute(),
            "--threads": threads,
            "--n-prompt": workload.prompt_tokens,
            "--n-gen": workload.tokens,
            "--n-depth": workload.context,
            "--flash-attn": "0,1",
            "--repetitions": 1,
            "--output": "json",
        }
        words = (str(word) for pair in flags.items() for word in pair)
        command = [str(self._program.absolute()), *words]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        try:
            tests = json.loads(done.stdout)
            prefill, decode = (
                max(float(test["avg_ts"]) for test in tests if test[key]) if count else None
                for key, count in (("n_prompt", workload.prompt_tokens), ("n_gen", workload.tokens))
            )
        except (ValueError, TypeError, KeyError):
            said = one_line(done.stderr[-400:].decode(errors="replace")) or "nothing"
            raise GlmchatError(
                f"{self._program} gave no timings (exit status {done.returncode}). Check that it "
                f"is a recent llama-bench that can load {self._gguf}. It said: {said}"
            ) from None
        return Speeds(prefill, decode)

"""Turns every failure into an error response, in OpenAI's format or in Anthropic's."""

import logging
import re
import traceback
from collections.abc import Mapping
from typing import Any, Literal

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException as RoutingError
from starlette.requests import ClientDisconnect

from glmchat.errors import ContextFullError, GlmchatError

log = logging.getLogger("glmchat.server")

CONTEXT_FULL = "context_length_exceeded"

_LONGEST_MESSAGE = 1000  # a message may quote a client's value
# In the path of an error, the type that pydantic tried.
_UNION_MEMBER = re.compile(r"(constrained-)?(str|bool|int|float)|[A-Z][a-z]\w*|.*\[.*")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: Problem


class AnthropicProblem(BaseModel):
    type: str
    message: str


class AnthropicErrorBody(BaseModel):
    type: Literal["error"]
    error: AnthropicProblem


class ApiError(HTTPException):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        message = message[:_LONGEST_MESSAGE]
        super().__init__(status, message, dict(headers or {}))
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.problem = Problem(message=message, type=kind, param=param, code=code)

    def for_openai(self) -> dict[str, Any]:
        return ErrorBody(error=self.problem).model_dump()

    def for_anthropic(self) -> dict[str, Any]:
        # Agents look for these words, and then shorten their history.
        lead = "prompt is too long: " if self.problem.code == CONTEXT_FULL else ""
        kind = _ANTHROPIC_TYPES.get(self.status_code, "invalid_request_error")
        problem = AnthropicProblem(type=kind, message=lead + self.problem.message)
        return AnthropicErrorBody(type="error", error=problem).model_dump()

    def response(self, http: Request) -> JSONResponse:
        is_anthropic = http.scope["path"].startswith("/v1/messages")
        body = self.for_anthropic() if is_anthropic else self.for_openai()
        return JSONResponse(body, self.status_code, self.headers)


def as_api_error(error: Exception, status: int) -> ApiError:
    """Translate what the engine raised. `status` is the HTTP status for a GlmchatError."""
    match error:
        case ApiError():
            return error
        case ContextFullError():
            return ApiError(400, str(error), code=CONTEXT_FULL)
        case GlmchatError():
            return ApiError(status, str(error))
    # The message of an unforeseen error may quote the prompt, so log only its traceback.
    place = "".join(traceback.format_tb(error.__traceback__))
    log.error("A request failed with %s:\n%s", type(error).__name__, place)
    return ApiError(500, f"The request failed with {type(error).__name__}; see the server's log.")


async def answer_error(http: Request, error: Exception) -> JSONResponse:
    match error:
        case ClientDisconnect():
            refusal = ApiError(400, "The client left before its body was whole.")
        case RoutingError() if not isinstance(error, ApiError):
            message = f"{error.detail}: {http.method} {http.scope['path']}. See /openapi.json."
            refusal = ApiError(error.status_code, message, headers=error.headers)
        case _:
            refusal = as_api_error(error, 500)
    # Its frames hold the body, and refer to the error, so only a full collection would free them.
    error.__traceback__ = error.__context__ = None
    about = refusal.problem.param or refusal.problem.code
    log.info("Refused with %d%s", refusal.status_code, f" for {about[:60]!r}" if about else "")
    return refusal.response(http)


def invalid_body(error: ValidationError) -> ApiError:
    # Pydantic reports an error for each member of a union; the deepest is for the intended one.
    problems = error.errors(include_url=False, include_context=False, include_input=False)
    problem = max(problems, key=lambda problem: len(problem["loc"]))
    steps = [step if isinstance(step, int) else step[:60] for step in problem["loc"]]
    path = "".join(
        f"[{step}]" if isinstance(step, int) else f".{step}"
        for step in steps
        if not _UNION_MEMBER.fullmatch(str(step))
    )
    param = path.removeprefix(".") or None
    reason = problem["msg"].removeprefix("Value error, ")
    code = "unsupported_parameter" if problem["type"] == "unsupported_parameter" else None
    return ApiError(400, f"{param or 'The request'}: {reason}.", param=param, code=code)

"""From a request's body to the engine's request."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from glmchat.engine.messages import Message, ModelInfo, Request
from glmchat.options import OptionError, ReplyOptions
from glmchat.server.bodies import Body, ChatBody, ChatMessage, CompletionBody, Tool
from glmchat.server.errors import ApiError


def completion_request(body: CompletionBody, defaults: Request) -> Request:
    return replace(_shared(body, defaults), prompt=body.prompt, logprobs=body.logprobs)


def chat_request(
    body: ChatBody, tools: Sequence[Mapping[str, Any]], defaults: Request, info: ModelInfo
) -> Request:
    """`tools` are the body's as they were sent, since the template prints their keys in order."""
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs set to true.", param="top_logprobs")
    if body.add_generation_prompt == body.continue_final_message:
        message = "add_generation_prompt must be the opposite of continue_final_message."
        raise ApiError(400, message, param="add_generation_prompt")
    request = _shared(body, defaults)
    values = dict(body.chat_template_kwargs)
    switch = values.pop("enable_thinking", None)
    effort = values.pop("reasoning_effort", body.reasoning_effort)
    options = _overridden(
        _with_thinking(request.options, switch, effort, info),
        max_tokens=body.max_completion_tokens,
        think_budget=body.thinking_token_budget,
    )
    choice = body.tool_choice
    return replace(
        request,
        messages=[_message(message) for message in body.messages],
        options=options,
        continues=body.continue_final_message,
        tools=tools,
        tool_choice=choice.model_dump(exclude_unset=True) if isinstance(choice, Tool) else choice,
        parallel_tool_calls=body.parallel_tool_calls,
        template_values=values,
        logprobs=body.top_logprobs if body.logprobs else None,
    )


def _shared(body: Body, defaults: Request) -> Request:
    options = _overridden(
        defaults.options,
        max_tokens=body.max_tokens,
        stop=None if body.stop is None else tuple(body.stop),
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=0 if body.top_k == -1 else body.top_k,
        min_p=body.min_p,
        seed=body.seed,
        rep_penalty=body.repetition_penalty,
        degen_window=body.degen_window,
        draft=body.draft,
        draft_depth=body.draft_depth,
    )
    if body.response_format or body.grammar:
        options = replace(options, grammar=None, json_schema=None)
    return replace(
        defaults,
        options=options,
        schema=_schema(body),
        grammar=body.grammar,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
    )


def _overridden(options: ReplyOptions, **values: Any) -> ReplyOptions:
    given = {name: value for name, value in values.items() if value is not None}
    try:
        return replace(options, **given)
    except OptionError as error:
        raise ApiError(400, str(error), param=error.name) from None


def _schema(body: Body) -> Mapping[str, Any] | None:
    wanted = body.response_format
    if wanted is None or wanted.type == "text":
        return None
    return wanted.json_schema.schema_ if wanted.json_schema else {"type": "object"}


def _message(message: ChatMessage) -> Message:
    fields = message.model_dump(exclude_none=True, exclude={"content"})
    fields["content"] = "".join(part.text for part in message.content)
    if message.role == "developer":
        fields["role"] = "system"
    if not message.tool_calls:
        del fields["tool_calls"]
    return fields


def _with_thinking(
    options: ReplyOptions, switch: Any, effort: Any, info: ModelInfo
) -> ReplyOptions:
    if switch is None and effort is None:
        return options
    param = "chat_template_kwargs" if effort is None else "reasoning_effort"
    if not isinstance(switch, bool | None):
        raise ApiError(400, "enable_thinking is true or false.", param="chat_template_kwargs")
    if switch is False or effort == "none":
        if info.thinking == "always":
            raise ApiError(400, f"{info.name} cannot stop thinking.", param=param)
        return replace(options, no_think=True, effort=None)
    if info.thinking == "never":
        raise ApiError(400, f"{info.name} cannot think; leave out {param}.", param=param)
    if effort is None or not info.efforts:  # without levels, any effort just turns thinking on
        return replace(options, no_think=False)
    if effort not in info.efforts:
        message = f"{info.name} has no such effort; choose from {', '.join(info.efforts)}."
        raise ApiError(400, message, param=param)
    return replace(options, no_think=False, effort=effort)

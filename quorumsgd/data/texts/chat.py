"""A conversation as its tokenizer's chat template writes it, and where the replies lie in that text."""

import re
from datetime import date
from os.path import commonprefix
from typing import Any

from quorumsgd.data.texts.coder import Span
from quorumsgd.data.texts.records import Record
from quorumsgd.errors import InputError, cause, shown

Message = dict[str, Any]
REPLIER = "assistant"
OTHER_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"), REPLIER)
TODAY = date(2025, 1, 1)  # for a template that writes the date, which would change the data from day to day
NOW = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


def messages_of(record: Record, key: str) -> list[Message]:
    """ShareGPT's files have `from` and `value` in place of `role` and `content`."""
    given, messages = record.get(key), []
    for entry in given if isinstance(given, list) and given else [None]:
        items = entry.items() if isinstance(entry, dict) else ()
        message = {name.strip().lower(): value for name, value in items if value is not None}
        role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            content = "".join(str(part.get("text") or "") for part in content)
        if not isinstance(role, str) or not isinstance(content, str) and (content or "tool_calls" not in message):
            raise record.error(
                f'has no list of messages under {shown(key)}. Write each as in {{"role": "user", "content": "Hi."}}.'
            )
        role = role.strip().lower()
        messages.append(message | {"role": OTHER_ROLES.get(role, role), "content": record.checked(content or "")})
    return messages


def chat_of(record: Record, key: str) -> list[Message]:
    """Its system prompt may stand beside the messages."""
    messages = messages_of(record, key)
    if not record.get("system") or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": record.text("system")}, *messages]


def rendered(tokenizer: Any, record: Record, messages: list[Message], asks_for_reply: bool = False) -> str:
    if not tokenizer.chat_template:
        raise InputError(
            f"data: {record.place} has messages, and tokenizer {tokenizer.name_or_path} has no chat template.\n"
            "Use a model that was tuned for chat, or give each record a prompt and a completion as plain text."
        )
    tools = record.get("tools") or None
    try:
        template = NOW.sub(lambda call: repr(TODAY.strftime(call[2])), tokenizer.get_chat_template(tools=tools))
        options = {"tools": tools, "chat_template": template, "add_generation_prompt": asks_for_reply}
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
    except Exception as error:
        raise record.error(f"does not suit the tokenizer's chat template: {cause(error)}. Mend its messages.") from None


def replies_in(tokenizer: Any, record: Record, messages: list[Message], first: int = 1) -> tuple[str, list[Span]]:
    """A reply runs from where the model would be asked for it to the end of its turn. Those before `first` are left."""
    text, spans = rendered(tokenizer, record, messages), []
    for turn in (turn for turn in range(first, len(messages)) if messages[turn]["role"] == REPLIER):
        asked = rendered(tokenizer, record, messages[:turn], asks_for_reply=True)
        answered = text if turn == len(messages) - 1 else rendered(tokenizer, record, messages[: turn + 1])
        start, end = (len(commonprefix([each, text])) for each in (asked, answered))
        words = messages[turn]["content"].strip()
        if answered is not text and words not in text[start:end]:  # the template writes a last turn in another way
            words = words.rpartition("</think>")[2].strip()  # and may drop the reasoning of the earlier ones
            end = text.find(words, start) + len(words)
            if end < start + len(words):
                raise record.error(
                    f"has a reply in message {turn + 1} that the chat template leaves out. End it there."
                )
            end += len(commonprefix([answered.rpartition(words)[2], text[end:]]))
        spans.append((start, end))
    if not spans:
        roles = ", ".join(dict.fromkeys(message["role"] for message in messages))
        raise record.error(f"has the roles {roles}, and no reply: a later message of the role {REPLIER}. Add one.")
    return text, spans

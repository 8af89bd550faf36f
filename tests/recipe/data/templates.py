"""Chat templates with the habits of the most used families, and a tokenizer that has their tokens."""

import itertools

from tests.recipe.support import tokenizer

CONTROLS = ["<|go|>", "<|end|>", "<|call|>", "<|return|>", "<|user|>", "<|bot|>", "<|result|>"]

_TOOLS = "{% for t in tools or [] %}[{{ t.function | tojson }}]{% endfor %}"
_CALLS = (
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
)
_EACH = _TOOLS + "{% for m in messages %}"
_HEAD = "<|go|>{{ m.role }}:"
_BODY = "{{ m.content }}" + _CALLS
_PROMPT = "{% endfor %}{% if add_generation_prompt %}<|go|>assistant:{% endif %}"
_LAST_QUESTION = (
    "{% set asked = namespace(at=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set asked.at = loop.index %}{% endif %}{% endfor %}"
)
_SYSTEM = "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"

PLAIN = _EACH + _HEAD + _BODY + "<|end|>" + _PROMPT
WITHOUT_TOOLS = "{% for m in messages %}" + _HEAD + "{{ m.content }}<|end|>" + _PROMPT
FAMILIES = {
    # A system prompt of its own, and a line break after the end of a turn.
    "qwen2.5": "{% if messages[0].role != 'system' %}<|go|>system:Help.<|end|>{% endif %}"
    + (_EACH + _HEAD + _BODY + "<|end|>{{ '\\n' }}" + _PROMPT),
    # A start token, trimmed content, and another token after a tool call.
    "llama3": "{{ bos_token }}"
    + (_EACH + _HEAD + "{{ m.content | trim }}" + _CALLS)
    + ("{{ '<|call|>' if m.tool_calls else '<|end|>' }}" + _PROMPT),
    # The system prompt joins the first question, and the assistant has another name.
    "gemma": (_SYSTEM + _TOOLS + "{% for m in messages if m.role != 'system' %}")
    + ("<|go|>{{ m.role | replace('assistant', 'model') }}:{{ system if loop.first }}" + _BODY + "<|end|>")
    + _PROMPT.replace("assistant", "model"),
    # No generation prompt, and the system prompt is written only with the last turn, if that is no reply.
    "mistral": (
        _SYSTEM + _TOOLS + "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}"
    )
    + (_BODY + "</s>{% else %}<|go|>{{ system if loop.last }}{{ m.content }}<|end|>{% endif %}{% endfor %}"),
    # Reasoning is kept only since the last question.
    "qwen3": (_LAST_QUESTION + _EACH + _HEAD)
    + "{% if m.role == 'assistant' and loop.index > asked.at %}"
    + "<think>{{ m.reasoning_content }}</think>{% endif %}"
    + (_BODY + "<|end|>" + _PROMPT)
    + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}",
    # The last reply ends with another token than earlier ones, and its reasoning is a turn of its own.
    "gpt-oss": (_EACH + _HEAD + "{% set last = loop.last and m.role == 'assistant' %}")
    + ("{% if last and m.thinking %}{{ m.thinking }}<|end|>" + _HEAD + "{% endif %}" + _BODY)
    + ("{{ '<|call|>' if m.tool_calls else '<|return|>' if last else '<|end|>' }}" + _PROMPT),
    # The whole text is closed.
    "phi": PLAIN + "{% if not add_generation_prompt %}</s>{% endif %}",
    # No end of turn: generation stops on the next role's token.
    "glm": (_EACH + "{{ {'assistant': '<|bot|>', 'tool': '<|result|>'}.get(m.role, '<|user|>') }}" + _BODY)
    + _PROMPT.replace("<|go|>assistant:", "<|bot|>"),
    # The prompt opens the reasoning, replies lose theirs, and arguments must be text.
    "deepseek-r1": (_EACH + _HEAD + "{{ m.content.split('</think>')[-1] }}")
    + "{% for c in m.tool_calls or [] %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    + ("{{ '</s>' if m.role == 'assistant' }}" + _PROMPT.replace("assistant:", "assistant:<think>")),
    # It prompts for a reply whether asked to or not, and a reply has two closing tokens.
    "command": (_EACH + _HEAD + _BODY + "{{ '<|return|>' if m.role == 'assistant' }}<|end|>")
    + "{% endfor %}<|go|>assistant:",
    # No special token at all, as base models' templates have it.
    "vicuna": _EACH + "{{ m.role }}:" + _BODY + ";" + _PROMPT.replace("<|go|>", ""),
}
MARKED = (
    _EACH + _HEAD + "{% if m.role == 'assistant' %}Well;{% generation %}" + _BODY + "{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}<|end|>" + _PROMPT
)


def chat_tokenizer(template, controls=CONTROLS):
    words = tokenizer()
    words.add_special_tokens({"additional_special_tokens": list(controls)})
    words.chat_template = template
    return words


def marked(words, ids, targets):
    """The text of an example, with «its targets» marked."""
    runs = itertools.groupby(zip(map(int, ids), targets, strict=True), key=lambda token: token[1])
    texts = [(is_target, words.decode([token for token, _ in run])) for is_target, run in runs]
    return "".join(f"«{text}»" if is_target else text for is_target, text in texts)


def talk(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def calling(arguments, name="tide"):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def said(role, text):
    return f"<|go|>{role}:{text}<|end|>"


def taught(text):
    return f"<|go|>assistant:«{text}<|end|>»"

import json

import pytest

from jaxlowp.checkpoint.pretrained import open_model
from jaxlowp.cli import main
from jaxlowp.llm import chat
from jaxlowp.llm.loading import language_model
from jaxlowp.llm.text import Tokenizer

import tiny_llama

TEMPLATE = """{{ bos_token }}
{% for m in messages %}
  {% if m.role != 'user' or tools is not none %}{% continue %}{% endif %}
  {% generation %}{{ m.content | tojson }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}{{ eos_token }}{{ strftime_now('%%') }}{% endif %}
"""
TOKENS = {"bos_token": "[", "eos_token": {"content": "]"}, "add_bos_token": True}
NAMED = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]


def write(folder, files):
    tiny_llama.write(folder)
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_text(text, "utf-8-sig", newline="\r\n")
    return Tokenizer(language_model(open_model(folder)))


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": TOKENS | {"chat_template": NAMED}},
        {
            "tokenizer_config.json": TOKENS | {"chat_template": "no"},
            "chat_template.jinja": TEMPLATE,
        },
        {"special_tokens_map.json": TOKENS, "chat_template.json": {"chat_template": TEMPLATE}},
    ],
)
def test_templates_and_end_tokens_are_found(tmp_path, files):
    tokenizer = write(tmp_path, files)
    assert bytes(tokenizer.encode_chat("<é>{{ 1 }}")).decode() == '[\n"<é>{{ 1 }}"]%'
    assert tokenizer.stops() == {ord("]")}


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        (NAMED[:1], "None of the chat templates.*tool_use"),
        ("{% if %}", "Expected an expression"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ 'a' * 2000000 }}", "limit of 1,000,002 characters"),
    ],
)
def test_bad_templates_are_refused(tmp_path, template, message):
    tokenizer = write(tmp_path, {"tokenizer_config.json": {"chat_template": template}})
    with pytest.raises(ValueError, match=message):
        tokenizer.encode_chat("hi")


def test_a_template_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(chat, "_SECONDS", 0.5)
    with pytest.raises(ValueError, match="ran past the limit"):
        chat.chat_prompt("{% for _ in range(99999) %}" * 2 + "{% endfor %}" * 2, "hi", {})


def test_chat_is_hinted_at_and_answers(tmp_path, capsys):
    def generate(*words):
        assert main(["generate", str(tmp_path), *words, "--tokens", "3", "--json"]) == 0
        shown = capsys.readouterr()
        return json.loads(shown.out)["text"], shown.err

    write(tmp_path, {"chat_template.jinja": "A{{ messages[0].content }}he"})
    assert generate("pac", "--chat") == generate("Apache") != generate("pac")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(256)]}))
    assert "--chat" in generate("pac")[1]
    assert generate("pac", "--chat") == ("", "")

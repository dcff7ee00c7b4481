"""A tool-call format of your own: twinpod serve MODEL --tool-parser-plugin THIS_FILE

It reads `<call>name {"key": "value"}</call>`. For a format that only renames Hermes' tags,
subclass `TaggedJson` instead, and set `name`, `opener` and `closer`.
"""

from twinpod_tokenizers.replies.tool_parser import ToolParser


class NameThenJson(ToolParser):
    name = "name_then_json"
    opener = "<call>"
    other_markers = ("</call>",)

    def read_calls(self, reader):
        letters = []
        yield from reader.read_until([" ", "</call>"], letters.append)
        if letters and reader.next == " ":
            reader.begin_call("".join(letters))
            yield  # past the space
            yield from reader.read_json(reader.add_arguments)
            if reader.next == "</call>":
                yield

    def grammar(self, lark, tools, parallel):
        """Only a required, named or strict call needs this."""
        options = (f"{lark.text(tool.name + ' ')} {lark.arguments(tool)}" for tool in tools)
        call = lark.rule(f"({' | '.join(options)}) {lark.marker('</call>')}")
        return f"{call} ({lark.marker(self.opener)} {call})*" if parallel else call

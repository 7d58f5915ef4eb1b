"""Text to statements. Nothing here knows what an op means."""

import re
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from npusim.errors import Site, error

MAX_DEPTH = 64
"""Brackets that may be open at once."""

Operand = str | int | float
"""The name of a value, such as `%3`, or a literal."""

_SCALAR_TYPE = re.compile(r"index|[su]?i\d+|b?f\d+\w*")
_OPENERS = {"LPAR", "LSQB", "LBRACE", "_OPEN_DICTIONARY"}
_CLOSERS = {"RPAR", "RSQB", "RBRACE"}
_PUNCTUATION = ("ARROW", "COMMA", "COLON", "EQUAL")
_TYPE_STARTS = ("!", "memref<", "vector<", "tensor<")


class Bits(int):
    """A hexadecimal literal, which gives a float by its bit pattern."""


@dataclass(eq=False)
class Op:
    """A statement, with its parts sorted by kind and each kind in the order written."""

    name: str
    site: Site
    results: list[str] = field(default_factory=list)
    operands: list[Operand] = field(default_factory=list)
    clauses: dict[str, list[Operand]] = field(default_factory=dict)
    """Operands that follow a keyword: `ins(...)`, `shape = [...]`, `step %c1`."""
    attributes: dict[str, Any] = field(default_factory=dict)
    words: list[str] = field(default_factory=list)
    """Bare keywords, symbols and enumerants: `slt`, `@main`, `PIPE_V`."""
    types: list[str] = field(default_factory=list)
    regions: list[list["Op"]] = field(default_factory=list)
    successors: list[tuple[str, list[Operand]]] = field(default_factory=list)
    """The labels that it may branch to, each with what it passes."""

    def inputs(self) -> list[str]:
        """Every value that the statement names, but for its results."""
        groups = [self.operands, *self.clauses.values(), *(passed for _, passed in self.successors)]
        return [operand for group in groups for operand in group if isinstance(operand, str)]


def parse(text: str, file: str) -> list[Op]:
    """The top-level statements of a file."""
    reader = _Reader(file)
    statements = _parse_tree(text, file).children
    for alias in statements:
        if alias.data == "alias" and len(alias.children) == 2 and isinstance(alias.children[1], Token):
            reader.aliases[str(alias.children[0]).rstrip("=").strip()] = str(alias.children[1])
    return [reader.statement(tree) for tree in statements if tree.data == "statement"]


def walk(ops: list[Op]) -> list[Op]:
    """These statements and all within them, in the order written."""
    return [found for op in ops for found in (op, *(inner for region in op.regions for inner in walk(region)))]


@cache
def _parser() -> Lark:
    return Lark(files(__package__).joinpath("grammar.lark").read_text("utf-8"), parser="lalr")


def _parse_tree(text: str, file: str) -> Tree:
    parser = _parser().parse_interactive(text)
    unclosed: list[Token] = []
    try:
        for token in parser.iter_parse():
            if token.type in _OPENERS:
                unclosed.append(token)
                if len(unclosed) > MAX_DEPTH:
                    raise error("input", f"brackets nest more than {MAX_DEPTH} deep", Site(file, token.line or 0))
            elif token.type in _CLOSERS and unclosed:
                unclosed.pop()
        if not unclosed:
            return parser.feed_eof()
    except (UnexpectedCharacters, UnexpectedToken) as fault:
        rest = text[fault.pos_in_stream :] if fault.pos_in_stream else text
        at_end = isinstance(fault, UnexpectedToken) and fault.token.type == "$END"
        if not at_end and ("}" in rest or not unclosed):
            found = rest.split(maxsplit=1)[0][:40]
            raise error("input", f"unexpected {found!r} at column {fault.column}", Site(file, fault.line)) from None
    inside = f": the '{unclosed[-1][-1]}' on line {unclosed[-1].line} is never closed" if unclosed else ""
    raise error("input", f"the file ends too soon{inside}", Site(file, text.rstrip().count("\n") + 1))


def _is(item: Any, *kinds: str) -> bool:
    return (item.type if isinstance(item, Token) else getattr(item, "data", None)) in kinds


def _number(text: str) -> int | float:
    if "x" in text:
        return Bits(int(text, 16))
    return int(text) if text.lstrip("-").isdigit() else float(text)


def _enumerant(text: str) -> str:
    """`RINT` from `#pto<round_mode RINT>`, and `nd` from `#pto.layout<nd>`."""
    inside = text.partition("<")[2][:-1].strip() or text
    return inside if "=" in inside else inside.split()[-1]


class _Reader:
    def __init__(self, file: str) -> None:
        self.file = file
        self.aliases: dict[str, str] = {}

    def statement(self, tree: Tree) -> Op:
        results: Any
        name: Any
        results, name, *items = tree.children
        op = Op(name.strip('"'), Site(self.file, (results or name).line))
        for result, count in re.findall(r"(%[\w.$-]+)(?::(\d+))?", results or ""):
            op.results += [result, *(f"{result}#{index}" for index in range(1, int(count or 1)))]
        self._sort(items, op, op.operands)
        return op

    def _sort(self, items: list[Any], op: Op, operands: list[Operand]) -> None:
        items = [item for item in items if item != "="]
        keyword = None
        for item, following in zip(items, [*items[1:], None], strict=False):
            if keyword == "loc":  # where the generator's own source had the statement
                keyword = None
            elif keyword and _is(item, "ANGLED"):
                op.attributes[keyword], keyword = self._attribute([item]), None
            elif keyword:
                self._sort([item], op, op.clauses.setdefault(keyword, []))
                keyword = None
            elif _is(item, "group"):
                self._sort(item.children, op, operands)
            elif _is(item, "region"):
                op.regions.append([self.statement(tree) for tree in item.children])
            elif _is(item, "dictionary"):
                op.attributes |= self._attribute([item])
            elif item.type == "SUCCESSOR":
                op.successors.append((str(item), operands := []))
            elif item.type == "VALUE":
                operands.append(item.removesuffix("#0"))
            elif item.type == "NUMBER":
                operands.append(_number(item))
            elif self._is_type(item):
                op.types.append(self.aliases.get(item, str(item)))
            elif item.type == "WORD" and (_is(following, "VALUE", "group") or self._is_enumerant(following)):
                keyword = str(item)
            elif not _is(item, *_PUNCTUATION):
                op.words.append(_enumerant(item) if item.type == "ANGLED" else item.replace('"', ""))

    def _is_type(self, item: Token) -> bool:
        if item.type == "WORD":
            return bool(_SCALAR_TYPE.fullmatch(item))
        # MLIR may print a type without its name where the op implies it: <loc=left, ...> or <f32>.
        return item.type == "ANGLED" and (item.startswith(_TYPE_STARTS) or bool(re.match(r"<\s*[a-z\d?]", item)))

    def _is_enumerant(self, item: Any) -> bool:
        return _is(item, "ANGLED") and not self._is_type(item)

    def _attribute(self, items: list[Any]) -> Any:
        if not items:
            return True
        item = items[0]
        if _is(item, "dictionary"):
            return {entry.children[0].strip('"'): self._attribute(entry.children[1:]) for entry in item.children}
        if isinstance(item, Tree):
            return [self._attribute([part]) for part in item.children if not _is(part, "region", *_PUNCTUATION)]
        if item.type == "NUMBER":
            return _number(item)
        if item.type == "ANGLED":
            return _enumerant(self.aliases.get(item, item))
        return {"true": True, "false": False}.get(item, item.strip('"'))

"""Preprocessed C++ as a list of top-level declarations, of which only those that the entry can reach are compiled.

That leaves out host code, other kernels, the branches of other tiling keys, and what is written for other chips.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from npusim.errors import Site

_MARKER = re.compile(r'^# *(?:line )?(\d+) "((?:[^"\\\n]|\\.)*)".*$', re.MULTILINE)
_TOKEN = re.compile(
    r"""^\#.*|R"([^(\s]*)\((?s:.*?)\)\1"|"(?:[^"\\\n]|\\.)*"|\d[\w.']*|'(?:[^'\\\n]|\\.)*'|\w+|::|->|<<<|[=!]=|\S""",
    re.MULTILINE,
)
_RESPELT = (
    (re.compile(r"\[ *(?:host *, *)?aicore *(?:, *host *)?\]|__attribute__\(\(aicore\)\)"), " __aicore__ "),
    (re.compile(r'\bextern *"C"'), 'extern "C++"'),  # so that an entry may be named like a function of C's library
    (re.compile(r"\b(?:std::)?printf\b(?= *\()"), "PRINTF"),
    (re.compile(r"(?:::)?\bstd::(?=mem(?:cpy|move|set)\b)"), "__builtin_"),
)
_CLOSES = {"(": ")", "[": "]", "{": "}"}
_CLASS_KEYS = ("class", "struct", "union", "enum")
_TAKES_PARENTHESES = {"__attribute__", "alignas", "decltype", "__mix__", "noexcept", "requires", "sizeof"}
_RUNS_ON_CHIP = {"__aicore__", "__global__", "constexpr", "consteval"}


@dataclass(eq=False)
class Declaration:
    """The tokens from `start` up to `stop`. `names` are those whose use needs it."""

    start: int
    stop: int
    scope: tuple[str, ...]
    names: list[str] = field(default_factory=list)
    is_class: bool = False
    is_template: bool = False
    parameters: int = 0  # a function's opening parenthesis

    @property
    def qualified(self) -> str:
        return "::".join((*filter(None, self.scope), self.names[-1]))


class Source:
    """One translation unit. Its files are named by their place in `files`, so that a build does not depend on paths."""

    def __init__(self, text: str, files: list[str]) -> None:
        def renumber(marker: re.Match[str]) -> str:
            name = marker[2].encode().decode("unicode_escape").encode("latin1").decode(errors="replace")
            files.extend([name] * (name not in files))
            return f'#line {max(1, int(marker[1]))} "{files.index(name)}"'

        text = _MARKER.sub(renumber, text)
        for pattern, spelling in _RESPELT:
            text = pattern.sub(spelling, text)
        found = [match for match in _TOKEN.finditer(text) if match[0][0] != "#"]
        self.files, self._text = files, text
        self._spans, self.tokens = [match.span() for match in found], [match[0] for match in found]
        self._partner = _pair_brackets(self.tokens)
        self._dead = dict(self._dead_branches())
        self.declarations = list(self._split(0, len(self.tokens), ()))
        classes = {each.names[0] for each in self.declarations if each.is_class and each.names}
        for each in self.declarations:
            if len(each.names) > 1 and each.names[-2] in classes and not each.is_class:
                each.names = each.names[-2:-1]  # a member comes with its class

    def _dead_branches(self) -> Iterator[tuple[int, int]]:
        """The bodies of `if (1 == 2)`, which is what the test for another tiling key has become."""
        for at, token in enumerate(self.tokens[:-1]):
            if token == "if":
                start = at + 1 + (self.tokens[at + 1] == "constexpr")
                body = self._partner.get(start, start) + 1
                if self.tokens[body : body + 1] == ["{"] and body in self._partner:
                    test = re.sub(r"[()]", "", "".join(self.tokens[start:body]))
                    pairs = [
                        re.fullmatch(r"(0|[1-9]\d*)[uUlL]*==(0|[1-9]\d*)[uUlL]*", part) for part in test.split("||")
                    ]
                    if all(pair and pair[1] != pair[2] for pair in pairs):
                        yield body + 1, self._partner[body]

    def _split(self, at: int, stop: int, scope: tuple[str, ...]) -> Iterator[Declaration]:
        tokens = self.tokens
        while at < stop:
            body = at + (tokens[at] == "inline")
            if tokens[body : body + 1] == ["namespace"] or tokens[at : at + 3] == ["extern", '"C++"', "{"]:
                opening = next((n for n in range(body, stop) if tokens[n] in "{=;"), body)
                if tokens[opening] == "{" and opening in self._partner:
                    inner = [name for name in tokens[body + 1 : opening] if name.isidentifier()]
                    yield from self._split(opening + 1, self._partner[opening], (*scope, *inner))
                    at = self._partner[opening] + 1
                    continue
            found = self._declaration(at, stop, scope)
            yield found
            at = found.stop

    def _declaration(self, start: int, stop: int, scope: tuple[str, ...]) -> Declaration:
        tokens, found, at = self.tokens, Declaration(start, stop, scope), start
        chain: list[str] = []  # the last name, with its qualifiers
        named = assigned = False
        while at < stop:
            token, before = tokens[at], tokens[at - 1] if at > start else ""
            if token == "<" and before.isidentifier() and before != "operator" and not assigned:
                found.is_template |= before == "template"
                at = self._past_angles(at, stop)
                continue
            if token == "operator" and not named:
                found.names, named = [*chain[-1:], token] if before == "::" else [], True
                at = found.parameters = next((n for n in range(at + 2, stop) if tokens[n] == "("), at + 1)
                continue
            if token in _CLASS_KEYS and not named:
                found.is_class = True
            elif token.isidentifier() and token not in ("final", *_TAKES_PARENTHESES):
                chain = [*chain, token] if before in ("::", "~") else [token]
            elif token in "({[=;:," and before not in _TAKES_PARENTHESES and tokens[at : at + 2] != ["[", "["]:
                if not named:
                    found.names, named = list(chain), True
                    if token == "(":
                        found.parameters, found.is_class = at, False
                elif token in "=,;[" and not found.parameters and (tokens[at - 2] in ",}" or not assigned):
                    found.names += [before] * before.isidentifier()
                assigned |= token == "="
            end = self._partner.get(at, at) if token in _CLOSES else at
            following = tokens[end + 1] if end + 1 < stop else ""
            is_body = token == "{" and found.parameters and not assigned and following not in (",", "{")
            is_macro = token == "(" and at == start + 1 and before.isupper() and following not in ("{", ";")
            if token == "{" and found.is_class and "enum" in tokens[start : start + 2]:
                found.names += [tokens[n] for n in range(at + 1, end) if tokens[n - 1] in "{,"]
            at = end + 1
            if token == ";" or is_body or is_macro:
                break
        found.stop = at
        if tokens[start] == "typedef":
            found.names, found.parameters = [*found.names, *filter(str.isidentifier, tokens[at - 2 : at])], 0
        return found

    def _past_angles(self, at: int, stop: int) -> int:
        depth = 0
        while at < stop and self.tokens[at] != ";":
            token = self.tokens[at]
            if self.tokens[at : at + 2] == ["<", "<"] and self._spans[at][1] == self._spans[at + 1][0]:
                at += 1
            elif (token in "<>" and self.tokens[at + 1 : at + 2] != ["="]) or (token == ">" and depth == 1):
                depth += 1 if token == "<" else -1
            at = self._partner[at] + 1 if token in _CLOSES and at in self._partner else at + 1
            if not depth:
                break
        return at

    def words(self, declaration: Declaration) -> list[str]:
        """Its tokens, but for dead branches."""
        found, at = [], declaration.start
        for start, stop in self._dead.items():
            if at <= start < declaration.stop:
                found += self.tokens[at:start]
                at = stop
        return found + self.tokens[at : declaration.stop]

    @property
    def entries(self) -> list[Declaration]:
        """The kernels that are defined here."""
        defined = (each for each in self.declarations if each.parameters and self.tokens[each.stop - 1] == "}")
        return [each for each in defined if "__global__" in self.tokens[each.start : each.parameters]]

    def parameter_names(self, function: Declaration) -> list[str]:
        inside = " ".join(self.tokens[function.parameters + 1 : self._partner[function.parameters]])
        return re.findall(r"(\w+) *(?:=[^,]*)?(?:,|$)", re.sub(r"<[^<>]*>", "", inside))

    def members(self, struct: str) -> list[str]:
        """The names of a struct's fields."""
        found = next((each for each in self.declarations if each.is_class and each.names[:1] == [struct]), None)
        body = next((at for at in range(found.start, found.stop) if self.tokens[at] == "{"), None) if found else None
        inside = self._split(body + 1, self._partner[body], ()) if body in self._partner and body else ()
        return [name for each in inside if not each.parameters for name in each.names]

    def _is_for_the_host(self, declaration: Declaration) -> bool:
        head = set(self.tokens[declaration.start : declaration.parameters])
        words = self.tokens[declaration.start : declaration.stop]
        if not declaration.parameters or head & _RUNS_ON_CHIP:
            return False
        if words[-1] != "}":
            return "<<<" in words or "std" in words
        return head.isdisjoint(("inline", "static", "template")) or "<<<" in words or "std" in words

    def reachable(self, names: Iterable[str]) -> list[Declaration]:
        """The declarations of these names, and of all that those use in turn."""
        by_name: dict[str, list[Declaration]] = defaultdict(list)
        spaces = {"AscendC", "matmul", "std", *(name for each in self.declarations for name in each.scope)}
        waiting, kept = [], set[Declaration]()
        for each in self.declarations:
            words = self.tokens[each.start : each.stop]
            if words[:2] == ["using", "namespace"]:
                known = words[2 + (words[2] == "::")] in spaces and "MicroAPI" not in words and "Reg" not in words
                kept.update([each] * known)
            elif not self._is_for_the_host(each):
                waiting += [each] * ("operator" in words and not each.names)
                for name in each.names[-1:] if each.parameters else each.names:
                    by_name[name].append(each)
        waiting += [each for name in names for each in by_name.pop(name, ())]
        while waiting:
            if (each := waiting.pop()) not in kept:
                kept.add(each)
                words = self.words(each)
                for before, word in zip(["", *words], words, strict=False):
                    if word in by_name and before not in (".", "->"):
                        waiting += by_name.pop(word)
        return [each for each in self.declarations if each in kept]

    def passed_as_arguments(self, kept: list[Declaration], names: Collection[str]) -> list[int]:
        """The tokens at which one of these functions is an argument, as in `Loop<half, Exp<half>>`."""
        tokens, wanted = self.tokens, set(names).difference(*(each.names for each in kept))
        uses = [(at, each.stop - 1) for each in kept for at in range(each.start, each.stop - 1) if tokens[at] in wanted]
        found, declared = [], set()
        for at, stop in uses:
            before = tokens[at - 3 if tokens[at - 2 : at] == ["AscendC", "::"] else at - 1]
            after = tokens[self._past_angles(at + 1, stop) if tokens[at + 1] == "<" else at + 1]
            if before in ("<", ",") and after in (",", ">", ")"):
                found.append(at)
            elif after != "(" and before != "=":  # the kernel has a variable or a constant of this name
                declared.add(tokens[at])
        enumerated = {word for each in kept for word in _enumerators(self.words(each))}
        return [at for at in found if tokens[at] not in declared | enumerated]

    def text(self, kept: list[Declaration], numbered: Collection[int] = ()) -> str:
        """The source with all other declarations blanked, every line where it was, and some tokens' numbers added."""
        wanted = set(kept)
        gaps = [(each.start, each.stop) for each in self.declarations if each not in wanted] + list(self._dead.items())
        parts, done = list[str](), 0
        for first, stop in sorted([*(gap for gap in gaps if gap[0] < gap[1]), *((at, at + 1) for at in numbered)]):
            start, end = self._spans[first][0], self._spans[stop - 1][1]
            if start >= done and first in numbered:
                parts, done = [*parts, self._text[done:end], f"_{first}"], end
            elif start >= done:
                parts += [self._text[done:start], re.sub(r"(?m)^(?!#line|#pragma pack).*", "", self._text[start:end])]
                done = end
        return "".join([*parts, self._text[done:]])

    @cached_property
    def _markers(self) -> list[re.Match[str]]:
        return list(_MARKER.finditer(self._text))

    def site(self, token: int) -> Site:
        place = self._spans[token][0]
        marker = self._markers[bisect_right(self._markers, place, key=lambda each: each.start()) - 1]
        return Site(self.files[int(marker[2])], int(marker[1]) + self._text.count("\n", marker.end(), place) - 1)

    def first_use(self, kept: list[Declaration], names: Iterable[str]) -> tuple[str, Site] | None:
        """The first of these names in the declarations, and its line."""
        wanted = set(names)
        for each in kept:
            if found := wanted.intersection(self.words(each)):
                at = next(n for n in range(each.start, each.stop) if self.tokens[n] in found)
                return self.tokens[at], self.site(at)
        return None


def _enumerators(words: list[str]) -> Iterator[str]:
    inside = False
    for word in words:
        inside = word == "enum" or (inside and word != ";")
        yield from [word] * inside


def _pair_brackets(tokens: list[str]) -> dict[int, int]:
    """Where each bracket closes. One that never does is left out, and the compiler then reports it."""
    partner, opened = {}, list[int]()
    for at, token in enumerate(tokens):
        if token in _CLOSES:
            opened.append(at)
        elif token in ")]}":
            while token == "}" and opened and tokens[opened[-1]] != "{":
                opened.pop()
            if opened and _CLOSES[tokens[opened[-1]]] == token:
                partner[opened.pop()] = at
    return partner

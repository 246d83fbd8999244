"""The manual's pages, as their code blocks, headings and links."""

import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.support import ROOT

PAGES = {path.stem: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]}


class Block(NamedTuple):
    language: str
    line: int  # Of its first line of code, from 0.
    text: str


def _tokens(path):
    return MarkdownIt().enable("table").parse(path.read_text())


def blocks(path):
    code = [token for token in _tokens(path) if token.type in ("fence", "code_block")]
    return [Block(token.info, token.map[0] + 1, token.content) for token in code]


def links(path):
    inline = [child for token in _tokens(path) for child in token.children or []]
    targets = [target for child in inline if (target := child.attrs.get("href") or child.attrs.get("src"))]
    return targets + re.findall(r'<img src="(.+?)"', path.read_text())


def sections(path):
    """Each heading's text and all that stands under it, by the anchor that GitHub gives it."""
    tokens, lines = _tokens(path), path.read_text().splitlines()
    headings = [(token, tokens[at + 1].content) for at, token in enumerate(tokens) if token.type == "heading_open"]
    found = {"": "\n".join(lines)}
    for at, (heading, title) in enumerate(headings):
        end = next((later.map[0] for later, _ in headings[at + 1 :] if later.tag <= heading.tag), None)
        found.setdefault(
            re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-"), "\n".join(lines[heading.map[0] : end])
        )
    return found


def follow(page, link):
    """The file, and the anchor in it."""
    name, _, anchor = link.partition("#")
    return Path(page.parent, name).resolve() if name else page, anchor

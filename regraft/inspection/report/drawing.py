"""Writes a picture as DOT, SVG or GraphML."""

import html
from collections.abc import Callable, Iterator

import networkx as nx

_COLOURS = {
    "input": ("#ffffff", "#8c959f"),
    "kept": ("#f0f2f4", "#8c959f"),
    "matched": ("#fff1c2", "#bf8700"),
    "new": ("#d8ebff", "#0969da"),
    "in_place": ("#c9f3d3", "#1a7f37"),
    "copy": ("#ffdcd7", "#cf222e"),
    "hidden": ("#ffffff", "#57606a"),
}
_MEANINGS = {"matched": "replaced", "new": "new", "in_place": "in place", "copy": "copies its base"}
# The fonts that viewers put in its place have the same widths, so text stays inside its box.
_FONT = 'fontname="DejaVu Sans Mono,Menlo,Consolas,monospace"'


def to_dot(picture: nx.DiGraph) -> str:
    return "\n".join(_dot_lines(picture)) + "\n"


def to_svg(picture: nx.DiGraph) -> str:
    import pygraphviz

    return str(pygraphviz.AGraph(string=to_dot(picture)).draw(format="svg", prog="dot").decode())


def to_graphml(picture: nx.DiGraph) -> str:
    return "\n".join(nx.generate_graphml(picture, named_key_ids=True)) + "\n"


WRITERS: dict[str, Callable[[nx.DiGraph], str]] = {
    ".svg": to_svg,
    ".dot": to_dot,
    ".graphml": to_graphml,
}


def _dot_lines(picture: nx.DiGraph) -> Iterator[str]:
    yield "digraph regraft {"
    yield f"  graph [{_FONT}, fontsize=11, ranksep=0.28, nodesep=0.22, label={_legend(picture)}]"
    yield f'  node [{_FONT}, fontsize=11, shape=box, style="filled,rounded"]'
    yield '  node [height=0.3, margin="0.14,0.04"]'
    yield '  edge [color="#57606a", arrowsize=0.6]'
    for side in ("before", "after"):
        yield f"  subgraph cluster_{side} {{"
        yield f'    graph [label="{picture.graph[side]}", fontsize=14, color="#d0d7de"]'
        for name, node in picture.nodes.items():
            if node["side"] == side:
                fill, line = _COLOURS[node["role"]]
                label = _label(node["title"], node["detail"])
                style = ', style="dashed,rounded"' if node["role"] == "hidden" else ""
                yield f'    {name} [label={label}, fillcolor="{fill}", color="{line}"{style}]'
        yield "  }"
    yield from (f"  {source} -> {user}" for source, user in picture.edges)
    yield "}"


def _label(title: str, detail: str) -> str:
    cells = [f"<b>{_escaped(title) or ' '}</b>"]
    cells += [f'<font point-size="9" color="#424a53">{_escaped(detail)}</font>'] if detail else []
    rows = "".join(f"<tr><td>{cell}</td></tr>" for cell in cells)
    return f'<<table border="0" cellspacing="0" cellpadding="1">{rows}</table>>'


def _escaped(text: str) -> str:
    """Graphviz reads backslashes even in HTML, and takes a lone bracket for a fault."""
    escaped = html.escape(text).replace("\\", "\\\\").replace("]", "&#93;")
    return escaped.replace("\n", "<br/>")


def _legend(picture: nx.DiGraph) -> str:
    roles = {role for _, role in picture.nodes(data="role")}
    cells = "".join(
        f'<td bgcolor="{_COLOURS[role][0]}">{meaning}</td>'
        for role, meaning in _MEANINGS.items()
        if role in roles
    )
    table = f'<<table border="0" cellspacing="6" cellpadding="4"><tr>{cells}</tr></table>>'
    return table if cells else '"Nothing changes"'

"""Tables as LaTeX, in which every name stays text."""

from collections.abc import Sequence

LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " ", "\r": " "}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "∞": r"$_\infty$"}
    | {"×": r"$\times$"}
)


def latex_table(caption: str, header: Sequence[str], *groups: Sequence[Sequence[str]]) -> str:
    """A `table` for the package booktabs, with a rule before each of the `groups` of rows."""

    def line(row: Sequence[str]) -> str:
        return " & ".join(cell.translate(LATEX) for cell in row) + r" \\"

    body = [text for rows in groups for text in (r"\midrule", *map(line, rows))]
    opening = r"\begin{table}", r"\centering", rf"\caption{{{caption.translate(LATEX)}}}"
    tabular = rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", r"\toprule", line(header), *body, r"\bottomrule"
    return "\n".join((*opening, *tabular, r"\end{tabular}", r"\end{table}", ""))

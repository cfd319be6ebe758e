"""The results as an SVG bar chart: a panel for each row, each on its own linear scale from zero."""

from html import escape

from benchmarks.spec import Results, Row

_WIDTH, _LABELS, _BARS, _LINE = 760, 190, 490, 20
_OURS, _THEIRS = "#1f6feb", "#9aa4af"


def draw(measured: list[tuple[Row, Results]]) -> str:
    shapes, y = [], 8
    for row, results in measured:
        finished = sorted((result for result in results.values() if result.runs), key=lambda result: result.seconds)
        y += _LINE
        shapes.append(f'<text x="12" y="{y}" font-weight="bold">{escape(row.title.replace("`", ""))}</text>')
        for result in finished:
            y += _LINE
            width = max(1, round(_BARS * result.seconds / finished[-1].seconds))
            colour = _OURS if result.entry.is_ours else _THEIRS
            shapes += [
                f'<text x="{_LABELS - 8}" y="{y}" text-anchor="end">{escape(result.entry.name)}</text>',
                f'<rect x="{_LABELS}" y="{y - 12}" width="{width}" height="15" fill="{colour}"/>',
                f'<text x="{_LABELS + width + 6}" y="{y}">{result.seconds:.3g} s</text>',
            ]
        y += _LINE // 2
    style = 'font-family="sans-serif" font-size="13"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + 8}" {style}>'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])

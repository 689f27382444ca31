"""Draws the pictures of `layouts.md` into `pictures/` beside this file: `make pictures`."""

from pathlib import Path

FOLDER = Path(__file__).with_name("pictures")
RANKS = range(4)
# By who holds a part: one rank, one rank of each replica, or all. The colours suit colour-blind readers.
FILLS = {"0": "#8ecdf0", "1": "#f5c05c", "2": "#7fd6b4", "3": "#e8b0d0", "0, 2": "#8ecdf0", "1, 3": "#f5c05c"}
INK, FAINT, SHARED, PAPER = "#1f2328", "#59636e", "#dde1e6", "#fbfbf9"
WIDTH, TOP, SIDE = 880, 100, 160
BATCH, MODEL, FLOW, COLUMN = 44, 236, 420, 66


def text(x, y, words, size=14, anchor="middle", colour=INK, more=""):
    return f'<text x="{x:g}" y="{y:g}" font-size="{size}" text-anchor="{anchor}" fill="{colour}"{more}>{words}</text>'


def box(x, y, width, height, fill, label="", size=13):
    shape = f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" rx="3" fill="{fill}" stroke="{FAINT}"/>'
    return shape + (text(x + width / 2, y + height / 2 + size / 3, label, size) if label else "")


def arrow(x1, y1, x2, y2):
    return f'<path d="M{x1:g} {y1:g}L{x2:g} {y2:g}" stroke="{FAINT}" marker-end="url(#head)"/>'


def card(title, height, parts):
    """A picture brings its own paper, so that it reads the same on a light page and on a dark one."""
    head = '<marker id="head" viewBox="0 0 6 6" refX="6" refY="3" markerWidth="6" markerHeight="6" orient="auto">'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
        ' font-family="Helvetica, Arial, DejaVu Sans, sans-serif">',
        f'<title>{title}</title><defs>{head}<path d="M0 0L6 3L0 6z" fill="{FAINT}"/></marker></defs>',
        f'<rect x="1" y="1" width="{WIDTH - 2}" height="{height - 2}" rx="10" fill="{PAPER}" stroke="{SHARED}"/>',
        text(24, 34, title, 18, "start", more=' font-weight="bold"'),
        *parts,
        "</svg>\n",
    ]
    return "\n".join(lines)


def square(x, heading, down, across, rows, gap):
    """Cut into `rows`, each of which lists the holders of its cells."""
    yield text(x + SIDE / 2, TOP - 30, heading, 15, more=' font-weight="bold"')
    yield text(x + SIDE / 2, TOP - 8, across, 13, colour=FAINT)
    yield text(0, 0, down, 13, colour=FAINT, more=f' transform="translate({x - 8} {TOP + SIDE / 2:g}) rotate(-90)"')
    height = (SIDE + gap) / len(rows)
    for row, cells in enumerate(rows):
        width = SIDE / len(cells)
        for column, cell in enumerate(cells):
            yield box(x + column * width, TOP + row * height, width, height - gap, FILLS.get(cell, SHARED), cell)


def middle(rank):
    return FLOW + (rank + 0.5) * COLUMN


def work(rank, y, label):
    return box(FLOW + rank * COLUMN + 2, y, COLUMN - 4, 22, FILLS[str(rank)], label, 12)


def remark(y, lines):
    top = y + 4 - 8 * (len(lines) - 1)
    return [text(FLOW + 4 * COLUMN + 10, top + 16 * at, line, 13, "start") for at, line in enumerate(lines)]


def flow(*steps):
    """Time runs down. A step is a label for each rank's work, or groups of ranks that exchange data and a remark."""
    parts, y = [], TOP
    for step in steps:
        if isinstance(step, str):
            parts += [work(rank, y, step.format(rank)) for rank in RANKS]
            y += 22
        else:
            groups, *words = step
            pairs = [(source, target) for group in groups for source in group for target in group if source != target]
            parts += [arrow(middle(a) + 5 * (b - a), y + 1, middle(b) + 9 * (a - b), y + 46) for a, b in pairs]
            parts += remark(y + 24, words)
            y += 48
    return parts, y


def staircase():
    """The forward passes of three micro-batches."""
    parts = []
    for rank in RANKS:
        for at, name in enumerate("ABC"):
            y = TOP + 36 * (rank + at)
            parts.append(work(rank, y, name))
            if rank + 1 in RANKS:
                parts.append(arrow(middle(rank) + 16, y + 22, middle(rank + 1) - 16, y + 35))
    parts += remark(TOP + 30, ["Micro-batches A, B and C", "pass from stage to stage."])
    parts += remark(TOP + 100, ["Their gradients return", "the same way."])
    parts += remark(TOP + 170, ["In the empty corners,", "ranks wait."])
    return parts, TOP + 36 * 5 + 22


def parallelism(title, batch, blocks, sent, heading="One block", across="weights"):
    parts, bottom = sent
    parts += square(BATCH, "Who computes", "rows of the batch", "positions", batch, 0)
    parts += square(MODEL, "Who stores", "blocks of the model", across, blocks, 8)
    parts += [text(FLOW + 2 * COLUMN, TOP - 30, heading, 15, more=' font-weight="bold"')]
    parts += [text(middle(rank), TOP - 8, f"rank {rank}", 13, colour=FAINT) for rank in RANKS]
    return card(title, max(bottom, TOP + SIDE) + 24, parts)


def nodes():
    parts = []
    for node in range(4):
        x, y = 110 + 390 * (node % 2), 84 + 160 * (node // 2)
        parts += [box(x, y, 300, 112, "none"), text(x + 8, y + 18, f"node {node}", 13, "start", FAINT)]
        for gpu in range(8):
            place = x + 60 + 58 * (gpu % 4), y + 26 + 44 * (gpu // 4)
            parts += [box(*place, 52, 32, FILLS[str(gpu % 4)], str(8 * node + gpu))]
        parts += [arrow(x + 46, y + 64, x + 46, y + end) for end in (34, 94)] + [text(x + 26, y + 68, "dp")]
        parts += [arrow(x + 173 + 15 * way, y + 14, x + 173 + 87 * way, y + 14) for way in (-1, 1)]
        parts += [text(x + 173, y + 18, "tp")]
    for at in range(2):
        x, y = 260 + 390 * at, 140 + 160 * at
        parts += [arrow(x, 220, x, end) for end in (199, 241)] + [text(x + 10, 225, "pp", anchor="start")]
        parts += [arrow(455, y, end, y) for end in (413, 497)] + [text(455, y - 10, "dp_replicate", 13)]
        parts += [text(60, y + 4, f"stage {at}"), text(x, 72, f"replica {at}")]
    return card("32 ranks on 4 nodes: pp=2, dp_replicate=2, dp=2, tp=4", 380, parts)


def pictures():
    each, everyone, pairs = list("0123"), [RANKS], [(0, 1), (2, 3)]
    by_rows, sharded, whole = [[rank] for rank in each], [each] * 4, [["all ranks"]]

    def fully_sharded(groups):
        gather, reduce = (groups, "All-gather the", "block's weights"), (groups, "Reduce-scatter", "their gradients")
        return "shard", gather, "its rows", reduce, "shard"

    between_replicas = [(0, 2), (1, 3)], "All-reduce the gradients", "between the replicas"
    gather, reduce = (everyone, "All-gather the", "activations"), (everyone, "Reduce-scatter", "the partial sums")
    to_heads, back = (everyone, "All-to-all: positions", "for heads"), (everyone, "All-to-all: heads", "for positions")
    to_experts = everyone, "All-to-all: tokens go", "to their experts"
    home = everyone, "All-to-all: the results", "come back"
    return {
        "dp": parallelism(
            "dp=4: split the rows, and shard the weights", by_rows, sharded, flow(*fully_sharded(everyone))
        ),
        "dp_replicate": parallelism(
            "dp_replicate=2, dp=2: two replicas, each sharded over two ranks",
            by_rows,
            [["0, 2", "1, 3"]] * 4,
            flow(*fully_sharded(pairs), between_replicas, "shard"),
        ),
        "tp": parallelism(
            "tp=4: split each layer",
            whole,
            sharded,
            flow("norm", gather, "its heads", reduce, "norm"),
            "One attention layer",
            "heads or features",
        ),
        "cp": parallelism(
            "cp=4: split the positions, and shard the weights",
            [each],
            sharded,
            flow("q, k, v", to_heads, "attention", back, "MLP"),
        ),
        "pp": parallelism("pp=4: split the blocks into stages", whole, by_rows, staircase(), "The forward passes"),
        "ep": parallelism(
            "dp=4 with ep=4: split the experts",
            by_rows,
            sharded,
            flow("router", to_experts, "expert {}", home, "sum"),
            "One layer of experts",
            "whole experts",
        ),
        "nodes": nodes(),
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, drawing in pictures().items():
        (FOLDER / f"{name}.svg").write_text(drawing)

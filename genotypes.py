"""What a cell is, in the DARTS space (S1) and in NAS-Bench-201's (S2).

An individual is an array of genes, the papers' alpha: a row per edge, a column per operation.
`derive` reads the cell out of it, and `decode` is equation 2 of the EvNAS paper.

    cell = derive(np.random.rand(2, 14, 8))
    assert parse(str(cell)) == cell

For another supernet's alpha, pass `primitives`: the names of its columns, in its own order.
"""

import ast
import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

# The searched operations, in column order. Append a name from operations.OPS to search it too.
PRIMITIVES = [
    "none",
    "max_pool_3x3",
    "avg_pool_3x3",
    "skip_connect",
    "sep_conv_3x3",
    "sep_conv_5x5",
    "dil_conv_3x3",
    "dil_conv_5x5",
]
PRIMITIVES_201 = ["none", "skip_connect", "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3"]
# What a written cell may hold, whatever is being searched. NASNet and AmoebaNet use the last two.
_BUILT_IN = (*PRIMITIVES, *PRIMITIVES_201, "sep_conv_7x7", "conv_7x1_1x7")
_MOST_NODES = 100
_Names = Sequence[str] | None
# What a paper, a web page or a word processor makes of quotes and spaces.
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\xa0\u2009\u202f", "''''   ", "\u200b")


def darts_edges(nodes: int) -> list[tuple[int, int]]:
    """Return each row's (source, target) in a DARTS cell. States 0 and 1 are its inputs."""
    return [(source, target) for target in range(2, 2 + nodes) for source in range(target)]


EDGES = darts_edges(4)
EDGES_201 = [(source, target) for target in range(1, 4) for source in range(target)]


class Genotype(NamedTuple):
    """A DARTS cell. Entries 2n and 2n + 1 are the (operation, source state) of state n + 2."""

    normal: list[tuple[str, int]]
    normal_concat: Sequence[int]
    reduce: list[tuple[str, int]]
    reduce_concat: Sequence[int]


class Genotype201(NamedTuple):
    """A NAS-Bench-201 cell: the operation on each of EDGES_201."""

    ops: tuple[str, ...]

    def __str__(self) -> str:
        entries = [f"{op}~{source}" for op, (source, _) in zip(self.ops, EDGES_201, strict=True)]
        return "|{}|+|{}|{}|+|{}|{}|{}|".format(*entries)


Cell = Genotype | Genotype201


# Part 1: genes, and the cells that they stand for.


def _as_genes(alpha: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    alpha = np.asarray(alpha, dtype=np.float64)
    if alpha.shape != shape or not np.isfinite(alpha).all():
        raise ValueError(f"alpha must be a finite array of shape {shape}; it has {alpha.shape}")
    return alpha


def _kept(alpha: np.ndarray, names: Sequence[str]) -> Iterator[tuple[int, int, int]]:
    """Yield the (cell type, row, column) of each operation that a cell keeps: EvNAS's Figure 1."""
    nodes = _nodes(alpha)
    edges = darts_edges(nodes)
    for kind, genes in enumerate(_as_genes(alpha, (2, len(edges), len(names)))):  # normal, reduce
        # The softmax of each edge. Summing in sorted order lets equal rows tie exactly.
        weights = np.exp(genes - genes.max(1, keepdims=True))
        weights /= np.sort(weights).sum(1, keepdims=True)
        # An edge's operation is its strongest one, other than `none`.
        weights[:, [name == "none" for name in names]] = -1
        operation, strength = weights.argmax(1), weights.max(1)
        # Each node keeps its two strongest edges.
        for node in range(2, 2 + nodes):
            incoming = [row for row, (_, target) in enumerate(edges) if target == node]
            for row in sorted(incoming, key=lambda row: -strength[row])[:2]:
                yield kind, row, int(operation[row])


def _nodes(alpha: np.ndarray) -> int:
    """Return the number of nodes that alpha has rows for. The papers' 14 rows make 4 nodes."""
    return next((n for n in range(1, 20) if np.shape(alpha)[1:2] == (len(darts_edges(n)),)), 4)


def derive(alpha: np.ndarray, primitives: _Names = None) -> Genotype:
    """Return the DARTS cell that a 2 x edges x operations array stands for."""
    names, nodes = primitives or PRIMITIVES, _nodes(alpha)
    edges = darts_edges(nodes)
    cell = Genotype([], list(range(2, 2 + nodes)), [], list(range(2, 2 + nodes)))
    for kind, row, column in _kept(alpha, names):
        (cell.normal, cell.reduce)[kind].append((names[column], edges[row][0]))
    return cell


def decode(alpha: np.ndarray, k: float = 1.0, primitives: _Names = None) -> np.ndarray:
    """Equation 2: k for each kept operation, and 0 elsewhere. The supernet takes its softmax."""
    decoded = np.zeros(np.shape(alpha))
    for kind, row, column in _kept(alpha, primitives or PRIMITIVES):
        decoded[kind, row, column] = k
    return decoded


def derive_201(alpha: np.ndarray, primitives: _Names = None) -> Genotype201:
    """Return the cell of a 6 x operations array: each edge's strongest operation, even `none`."""
    names = primitives or PRIMITIVES_201
    alpha = _as_genes(alpha, (len(EDGES_201), len(names)))
    return Genotype201(tuple(names[column] for column in alpha.argmax(-1)))


def decode_201(alpha: np.ndarray, k: float = 1.0, primitives: _Names = None) -> np.ndarray:
    """Equation 2 for NAS-Bench-201: k for each edge's strongest operation, and 0 elsewhere."""
    alpha = _as_genes(alpha, (len(EDGES_201), len(primitives or PRIMITIVES_201)))
    return k * np.eye(alpha.shape[-1])[alpha.argmax(-1)]


def encode(cell: Cell, primitives: _Names = None) -> np.ndarray:
    """Return genes from which this cell derives. If there are none, a ValueError says why."""
    names = list(primitives or (PRIMITIVES_201 if isinstance(cell, Genotype201) else PRIMITIVES))
    for *_, op in connections(cell):
        if op not in names:
            raise ValueError(f"{op} is not among the searched operations")
    if isinstance(cell, Genotype201):
        return np.eye(len(names))[[names.index(op) for op in cell.ops]]
    edges = darts_edges(max(len(cell.normal), len(cell.reduce)) // 2)
    genes = np.zeros((2, len(edges), len(names)))
    for n, (kind, source, target, op) in enumerate(connections(cell)):
        row = edges.index((source, target))
        # A node's second entry is a little weaker, which keeps the two in their order.
        genes[int(kind == "reduce"), row, names.index(op)] = 1 - 1e-9 * (n % 2)
    if [*map(list, derive(genes, names))] != [*map(list, cell)]:
        raise ValueError("a searched node reads two different states, and joins the output")
    return genes


# Part 2: a cell as a graph.


def nested(cell: Genotype) -> Genotype:
    """Return the cell as pt.darts writes it, with a list of two entries for each node."""

    def by_node(entries: list[tuple[str, int]]) -> Any:
        return [list(entries[n : n + 2]) for n in range(0, len(entries), 2)]

    return cell._replace(normal=by_node(cell.normal), reduce=by_node(cell.reduce))


def in_order(cell: Cell) -> Cell:
    """Sort each node's two entries. Their order means nothing, so one cell gets one text."""
    if isinstance(cell, Genotype201):
        return cell

    def entries(nodes: Any) -> list[tuple[str, int]]:
        return [entry for node in nodes for entry in sorted(node, key=lambda x: (x[1], x[0]))]

    normal, normal_concat, reduce, reduce_concat = nested(cell)
    return Genotype(entries(normal), sorted(normal_concat), entries(reduce), sorted(reduce_concat))


def connections(cell: Cell) -> list[tuple[str, int, int, str]]:
    """Return a cell's edges, as (cell type, source state, target state, operation)."""
    if isinstance(cell, Genotype201):
        return [("normal", *edge, op) for edge, op in zip(EDGES_201, cell.ops, strict=True)]
    return [
        (kind, source, 2 + i // 2, op)
        for kind, entries in (("normal", cell.normal), ("reduce", cell.reduce))
        for i, (op, source) in enumerate(entries)
    ]


def live_connections(cell: Cell) -> list[tuple[str, int, int, str]]:
    """Return the edges that lie on a path from a cell's input to its output."""
    inputs = 1 if isinstance(cell, Genotype201) else 2
    fed = {(kind, state) for kind in ("normal", "reduce") for state in range(inputs)}
    read = {(kind, state) for kind, states in outputs(cell).items() for state in states}
    edges = [edge for edge in connections(cell) if edge[3] != "none"]  # in their targets' order
    for kind, source, target, _ in edges:
        if (kind, source) in fed:
            fed.add((kind, target))
    for kind, source, target, _ in reversed(edges):
        if (kind, target) in read:
            read.add((kind, source))
    return [edge for edge in edges if (edge[0], edge[1]) in fed and (edge[0], edge[2]) in read]


def outputs(cell: Cell) -> dict[str, Sequence[int]]:
    """Return, for each cell type, the states that make its output."""
    if isinstance(cell, Genotype201):
        return {"normal": [3]}
    return {"normal": cell.normal_concat, "reduce": cell.reduce_concat}


def is_dead(cell: Cell) -> bool:
    """Tell whether no path leads from a cell's input to its output. Its network can only guess."""
    alive = {kind for kind, *_ in live_connections(cell)}
    # A DARTS cell's inputs, states 0 and 1, may themselves be part of its output.
    return any(kind not in alive and min(states) > 1 for kind, states in outputs(cell).items())


# Part 3: reading a cell from its text.


def parse(text: str, any_operation: bool = False) -> Cell:
    """Read a cell of either space. Nothing is evaluated; a ValueError names the faulty entry."""
    text = text.translate(_TYPOGRAPHY).strip()
    known = None if any_operation else _known_operations()
    if text.startswith("|"):
        return _parse_201(text, known)
    try:
        call = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"malformed cell: {getattr(error, 'msg', 'cannot be read')}") from None
    if not (isinstance(call, ast.Call) and ast.unparse(call.func).split(".")[-1] == "Genotype"):
        raise ValueError("malformed cell: expected Genotype(normal=...) or |operation~0|+...")
    # AutoDL's cells have further fields, which a DARTS cell leaves empty.
    words = [w for w in call.keywords if w.arg in Genotype._fields or not _is_none(w.value)]
    names = [*Genotype._fields[: len(call.args)], *(str(word.arg) for word in words)]
    values = [*call.args, *(word.value for word in words)]
    if sorted(names) != sorted(Genotype._fields) or len(values) != len(names):
        raise ValueError(
            f"malformed cell: expected {', '.join(Genotype._fields)}; found {', '.join(names)}"
        )
    fields = {name: _literal(name, value) for name, value in zip(names, values, strict=True)}
    return Genotype(*_checked("normal", fields, known), *_checked("reduce", fields, known))


def _known_operations() -> list[str]:
    names = [*_BUILT_IN, *PRIMITIVES, *PRIMITIVES_201]
    with contextlib.suppress(ImportError):  # this file also works alone, and without torch
        from operations import OPS

        names += OPS
    return list(dict.fromkeys(names))


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _literal(name: str, node: ast.expr) -> Any:
    try:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "list" and len(node.args) == 1:
            node = node.args[0]
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "range":
            return range(*map(ast.literal_eval, node.args))
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise ValueError(f"malformed cell: {name} is not a plain list") from None


def _checked(
    kind: str, fields: dict[str, Any], known: _Names
) -> tuple[list[tuple[str, int]], list[int]]:
    entries, concat = fields[kind], fields[f"{kind}_concat"]
    if not isinstance(entries, list | tuple):
        raise ValueError(f"malformed cell: {kind} is not a list of (operation, input)")
    if all(_is_pair(node) and all(map(_is_pair, node)) for node in entries):
        entries = [entry for node in entries for entry in node]  # pt.darts nests them by node
    for i, entry in enumerate(entries):
        where = f"{kind} entry {i}, {entry!r}"
        if not (_is_pair(entry) and isinstance(entry[0], str) and type(entry[1]) is int):
            raise ValueError(f"malformed cell: {where}, is not an (operation, input) pair")
        _check_operation(entry[0], known, where)
        if not 0 <= entry[1] < 2 + i // 2:
            raise ValueError(f"malformed cell: {where}, must read a state from 0 to {1 + i // 2}")
    if not entries or len(entries) % 2:
        raise ValueError(f"malformed cell: {kind} has {len(entries)} entries; a node takes two")
    if len(entries) > 2 * _MOST_NODES:
        raise ValueError(f"{kind} has {len(entries) // 2} nodes; the limit is {_MOST_NODES}")
    # A reduction cell's inputs are larger than its nodes, so they cannot join its output.
    states = range(2 if kind == "reduce" else 0, 2 + len(entries) // 2)
    listed = concat if isinstance(concat, list | tuple | range) else []
    if not listed or not all(type(state) is int and state in states for state in listed):
        raise ValueError(
            f"malformed cell: {kind}_concat, {concat!r}, must list states "
            f"from {states[0]} to {states[-1]}"
        )
    return [(op, source) for op, source in entries], list(concat)


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def _check_operation(name: str, known: _Names, where: str) -> None:
    if known and name not in known:
        raise ValueError(f"unknown operation {name!r} in {where}; there are {', '.join(known)}")


def _parse_201(text: str, known: _Names) -> Genotype201:
    nodes = [node.strip("|").split("|") for node in re.sub(r"\s", "", text).split("+")]
    if (sizes := [len(node) for node in nodes]) != [1, 2, 3]:
        raise ValueError(f"malformed cell: its nodes have {sizes} entries instead of [1, 2, 3]")
    ops = []
    for target, node in enumerate(nodes, 1):
        for source, entry in enumerate(node):
            where = f"node {target}'s entry {entry!r}"
            op, _, written_source = entry.partition("~")
            if written_source != str(source):
                raise ValueError(f"malformed cell: {where} should end in ~{source}")
            _check_operation(op, known, where)
            ops.append(op)
    return Genotype201(tuple(ops))


# Part 4: the published cells.
#
# NEvoNAS's were read from its authors' pictures, which do not show the order
# of a node's two entries. Checkpoint keys depend on that order, so load NEvoNAS weights with
# their own genotype.pickle.
# fmt: off
EvNAS_A = Genotype(
    [("sep_conv_3x3", 0), ("sep_conv_3x3", 1), ("sep_conv_5x5", 2), ("sep_conv_3x3", 1),
     ("skip_connect", 0), ("skip_connect", 2), ("dil_conv_5x5", 3), ("sep_conv_3x3", 1)],
    [2, 3, 4, 5],
    [("dil_conv_5x5", 1), ("avg_pool_3x3", 0), ("sep_conv_3x3", 0), ("avg_pool_3x3", 2),
     ("skip_connect", 1), ("skip_connect", 2), ("skip_connect", 1), ("sep_conv_5x5", 0)],
    [2, 3, 4, 5],
)
EvNAS_B = Genotype(
    [("sep_conv_5x5", 0), ("sep_conv_3x3", 1), ("sep_conv_5x5", 2), ("max_pool_3x3", 0),
     ("sep_conv_3x3", 0), ("sep_conv_3x3", 1), ("skip_connect", 0), ("sep_conv_5x5", 2)],
    [2, 3, 4, 5],
    [("skip_connect", 1), ("max_pool_3x3", 0), ("max_pool_3x3", 0), ("avg_pool_3x3", 1),
     ("skip_connect", 2), ("avg_pool_3x3", 3), ("sep_conv_5x5", 2), ("sep_conv_5x5", 0)],
    [2, 3, 4, 5],
)
EvNAS_C = Genotype(
    [("skip_connect", 0), ("sep_conv_3x3", 1), ("skip_connect", 2), ("sep_conv_5x5", 1),
     ("max_pool_3x3", 1), ("sep_conv_3x3", 0), ("sep_conv_3x3", 0), ("sep_conv_5x5", 3)],
    [2, 3, 4, 5],
    [("sep_conv_5x5", 1), ("dil_conv_3x3", 0), ("sep_conv_5x5", 0), ("skip_connect", 1),
     ("max_pool_3x3", 0), ("max_pool_3x3", 1), ("max_pool_3x3", 0), ("max_pool_3x3", 2)],
    [2, 3, 4, 5],
)
NEvoNAS_C10A = Genotype(
    [("sep_conv_5x5", 0), ("dil_conv_5x5", 1), ("sep_conv_3x3", 1), ("sep_conv_5x5", 2),
     ("skip_connect", 0), ("dil_conv_3x3", 3), ("max_pool_3x3", 0), ("dil_conv_3x3", 3)],
    [2, 3, 4, 5],
    [("sep_conv_3x3", 0), ("skip_connect", 1), ("sep_conv_3x3", 0), ("sep_conv_3x3", 2),
     ("skip_connect", 1), ("dil_conv_5x5", 3), ("dil_conv_3x3", 0), ("skip_connect", 3)],
    [2, 3, 4, 5],
)
NEvoNAS_C10B = Genotype(
    [("sep_conv_3x3", 0), ("skip_connect", 1), ("dil_conv_5x5", 0), ("dil_conv_5x5", 2),
     ("sep_conv_3x3", 1), ("max_pool_3x3", 2), ("skip_connect", 0), ("avg_pool_3x3", 2)],
    [2, 3, 4, 5],
    [("skip_connect", 0), ("dil_conv_3x3", 1), ("max_pool_3x3", 1), ("sep_conv_3x3", 2),
     ("sep_conv_3x3", 2), ("avg_pool_3x3", 3), ("max_pool_3x3", 3), ("sep_conv_3x3", 4)],
    [2, 3, 4, 5],
)
NEvoNAS_C10C = Genotype(
    [("sep_conv_3x3", 0), ("skip_connect", 1), ("avg_pool_3x3", 1), ("sep_conv_3x3", 2),
     ("dil_conv_3x3", 0), ("sep_conv_5x5", 1), ("avg_pool_3x3", 3), ("dil_conv_3x3", 4)],
    [2, 3, 4, 5],
    [("sep_conv_5x5", 0), ("sep_conv_5x5", 1), ("dil_conv_3x3", 0), ("sep_conv_3x3", 2),
     ("sep_conv_5x5", 1), ("dil_conv_3x3", 2), ("avg_pool_3x3", 0), ("dil_conv_5x5", 2)],
    [2, 3, 4, 5],
)
NEvoNAS_C100A = Genotype(
    [("skip_connect", 0), ("sep_conv_3x3", 1), ("sep_conv_3x3", 0), ("sep_conv_5x5", 1),
     ("skip_connect", 1), ("sep_conv_3x3", 2), ("sep_conv_3x3", 2), ("sep_conv_5x5", 3)],
    [2, 3, 4, 5],
    [("skip_connect", 0), ("sep_conv_5x5", 1), ("sep_conv_5x5", 0), ("skip_connect", 1),
     ("avg_pool_3x3", 0), ("skip_connect", 3), ("max_pool_3x3", 0), ("skip_connect", 1)],
    [2, 3, 4, 5],
)
NEvoNAS_C100B = Genotype(
    [("skip_connect", 0), ("dil_conv_3x3", 1), ("avg_pool_3x3", 1), ("max_pool_3x3", 2),
     ("sep_conv_5x5", 0), ("sep_conv_3x3", 1), ("avg_pool_3x3", 3), ("dil_conv_3x3", 4)],
    [2, 3, 4, 5],
    [("skip_connect", 0), ("sep_conv_5x5", 1), ("sep_conv_3x3", 0), ("dil_conv_3x3", 2),
     ("max_pool_3x3", 0), ("sep_conv_3x3", 1), ("dil_conv_3x3", 2), ("sep_conv_5x5", 4)],
    [2, 3, 4, 5],
)
NEvoNAS_C100C = Genotype(
    [("avg_pool_3x3", 0), ("sep_conv_5x5", 1), ("sep_conv_3x3", 0), ("max_pool_3x3", 1),
     ("max_pool_3x3", 0), ("skip_connect", 2), ("skip_connect", 0), ("sep_conv_5x5", 2)],
    [2, 3, 4, 5],
    [("dil_conv_5x5", 0), ("max_pool_3x3", 1), ("skip_connect", 1), ("max_pool_3x3", 2),
     ("avg_pool_3x3", 0), ("dil_conv_3x3", 2), ("sep_conv_3x3", 3), ("max_pool_3x3", 4)],
    [2, 3, 4, 5],
)
DARTS_V1 = Genotype(
    [("sep_conv_3x3", 1), ("sep_conv_3x3", 0), ("skip_connect", 0), ("sep_conv_3x3", 1),
     ("skip_connect", 0), ("sep_conv_3x3", 1), ("sep_conv_3x3", 0), ("skip_connect", 2)],
    [2, 3, 4, 5],
    [("max_pool_3x3", 0), ("max_pool_3x3", 1), ("skip_connect", 2), ("max_pool_3x3", 0),
     ("max_pool_3x3", 0), ("skip_connect", 2), ("skip_connect", 2), ("avg_pool_3x3", 0)],
    [2, 3, 4, 5],
)
DARTS_V2 = Genotype(
    [("sep_conv_3x3", 0), ("sep_conv_3x3", 1), ("sep_conv_3x3", 0), ("sep_conv_3x3", 1),
     ("sep_conv_3x3", 1), ("skip_connect", 0), ("skip_connect", 0), ("dil_conv_3x3", 2)],
    [2, 3, 4, 5],
    [("max_pool_3x3", 0), ("max_pool_3x3", 1), ("skip_connect", 2), ("max_pool_3x3", 1),
     ("max_pool_3x3", 0), ("skip_connect", 2), ("skip_connect", 2), ("max_pool_3x3", 1)],
    [2, 3, 4, 5],
)
NASNet = Genotype(
    [("sep_conv_5x5", 1), ("sep_conv_3x3", 0), ("sep_conv_5x5", 0), ("sep_conv_3x3", 0),
     ("avg_pool_3x3", 1), ("skip_connect", 0), ("avg_pool_3x3", 0), ("avg_pool_3x3", 0),
     ("sep_conv_3x3", 1), ("skip_connect", 1)],
    [2, 3, 4, 5, 6],
    [("sep_conv_5x5", 1), ("sep_conv_7x7", 0), ("max_pool_3x3", 1), ("sep_conv_7x7", 0),
     ("avg_pool_3x3", 1), ("sep_conv_5x5", 0), ("skip_connect", 3), ("avg_pool_3x3", 2),
     ("sep_conv_3x3", 2), ("max_pool_3x3", 1)],
    [4, 5, 6],
)
AmoebaNet = Genotype(
    [("avg_pool_3x3", 0), ("max_pool_3x3", 1), ("sep_conv_3x3", 0), ("sep_conv_5x5", 2),
     ("sep_conv_3x3", 0), ("avg_pool_3x3", 3), ("sep_conv_3x3", 1), ("skip_connect", 1),
     ("skip_connect", 0), ("avg_pool_3x3", 1)],
    [4, 5, 6],
    [("avg_pool_3x3", 0), ("sep_conv_3x3", 1), ("max_pool_3x3", 0), ("sep_conv_7x7", 2),
     ("sep_conv_7x7", 0), ("avg_pool_3x3", 1), ("max_pool_3x3", 0), ("max_pool_3x3", 1),
     ("conv_7x1_1x7", 0), ("sep_conv_3x3", 5)],
    [3, 4, 6],
)
PDARTS = Genotype(
    [("skip_connect", 0), ("dil_conv_3x3", 1), ("skip_connect", 0), ("sep_conv_3x3", 1),
     ("sep_conv_3x3", 1), ("sep_conv_3x3", 3), ("sep_conv_3x3", 0), ("dil_conv_5x5", 4)],
    [2, 3, 4, 5],
    [("avg_pool_3x3", 0), ("sep_conv_5x5", 1), ("sep_conv_3x3", 0), ("dil_conv_5x5", 2),
     ("max_pool_3x3", 0), ("dil_conv_3x3", 1), ("dil_conv_3x3", 1), ("dil_conv_5x5", 3)],
    [2, 3, 4, 5],
)
PC_DARTS = Genotype(
    [("sep_conv_3x3", 1), ("skip_connect", 0), ("sep_conv_3x3", 0), ("dil_conv_3x3", 1),
     ("sep_conv_5x5", 0), ("sep_conv_3x3", 1), ("avg_pool_3x3", 0), ("dil_conv_3x3", 1)],
    [2, 3, 4, 5],
    [("sep_conv_5x5", 1), ("max_pool_3x3", 0), ("sep_conv_5x5", 1), ("sep_conv_5x5", 2),
     ("sep_conv_3x3", 0), ("sep_conv_3x3", 3), ("sep_conv_3x3", 1), ("sep_conv_3x3", 2)],
    [2, 3, 4, 5],
)
PC_DARTS_ImageNet = Genotype(
    [("skip_connect", 1), ("sep_conv_3x3", 0), ("sep_conv_3x3", 0), ("skip_connect", 1),
     ("sep_conv_3x3", 1), ("sep_conv_3x3", 3), ("sep_conv_3x3", 1), ("dil_conv_5x5", 4)],
    [2, 3, 4, 5],
    [("sep_conv_3x3", 0), ("skip_connect", 1), ("dil_conv_5x5", 2), ("max_pool_3x3", 1),
     ("sep_conv_3x3", 2), ("sep_conv_3x3", 1), ("sep_conv_5x5", 0), ("sep_conv_3x3", 3)],
    [2, 3, 4, 5],
)
# fmt: on

PUBLISHED = {name: cell for name, cell in globals().items() if isinstance(cell, Genotype)}

# A basic residual block, as NAS-Bench-201 writes it: what a search has to beat.
ResNet = Genotype201(
    ("nor_conv_3x3", "none", "nor_conv_3x3", "skip_connect", "none", "skip_connect")
)

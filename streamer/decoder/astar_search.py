"""Incremental A* search over the window of uncommitted words.

A node is (cost, path, state). A path has one decision per word from the start of the window, so its
length is the node's position.

Each word's costs are reduced by their minimum. The sum of those minima over the remaining words is
an admissible and consistent heuristic, so ordering nodes by reduced cost orders them by cost plus
heuristic. Reduced costs are never negative, even for densities above one. Hence the first node to
reach a state is optimal, and the first to reach the newest word is the best path.

The open list persists between calls, as a costly node becomes competitive if later words penalize
the better paths. Dominated nodes persist too, as a commit may discard the node that dominates them.
"""

import math
from collections.abc import Iterator, Sequence
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from streamer.decoder.grammar import Costs, Grammar, State

type Node = tuple[float, bytes, State]


class Pruning(NamedTuple):
    beam: float = math.inf
    """A node is pruned if its cost exceeds the best at its position by this much."""
    max_states: float = math.inf
    """At most this many nodes are expanded at each position."""


class AStarSearch:
    def __init__(self, grammar: Grammar, pruning: Pruning) -> None:
        self._grammar, self._pruning = grammar, pruning
        self._open_nodes: list[Node] = [(0.0, b"", grammar.start_state)]
        self._cost_rows: list[list[list[float]]] = []
        self._expanded: list[dict[State, Node]] = [{}]
        self._dominated_nodes: list[Node] = []
        self._cutoffs = [math.inf]

    def set_costs(self, position: int, costs: Sequence[Costs]) -> None:
        """Replace the costs of all words from `position` on."""
        self._open_nodes = [node for node in self._open_nodes if len(node[1]) <= position]
        self._dominated_nodes = [node for node in self._dominated_nodes if len(node[1]) <= position]
        self._open_nodes += self._expanded[position].values()
        heapify(self._open_nodes)
        self._cost_rows[position:] = [
            (word_costs - word_costs.min()).reshape(len(word_costs), -1).tolist()
            for word_costs in costs
        ]
        self._expanded[position:] = [{} for _ in range(len(costs) + 1)]
        self._cutoffs[position + 1 :] = [math.inf] * len(costs)

    def get_hypotheses_within(self, margin: float) -> list[Node]:
        """Return complete paths, best first, including all within `margin` of the best cost."""
        heap, rows, expanded, cutoffs = (
            self._open_nodes,
            self._cost_rows,
            self._expanded,
            self._cutoffs,
        )
        get_moves, (beam, max_states) = self._grammar.get_moves, self._pruning
        window_length = len(rows)
        max_cost = (
            min(expanded[window_length].values())[0] + margin
            if expanded[window_length]
            else math.inf
        )
        while heap and heap[0][0] <= max_cost:
            node = cost, path, state = heappop(heap)
            position = len(path)
            closed = expanded[position]
            if state in closed:
                self._dominated_nodes.append(node)
                continue
            if cost > cutoffs[position] or len(closed) >= max_states:
                continue
            closed[state] = node
            if position == window_length:
                max_cost = min(max_cost, cost + margin)
                continue
            row, cutoff = rows[position][state[1]], cutoffs[position + 1]
            for column, move_cost, decision, successor in get_moves(state):
                total = cost + move_cost + row[column]
                if total < cutoff:
                    heappush(heap, (total, path + decision, successor))
                    if total + beam < cutoff:
                        cutoff = total + beam
            cutoffs[position + 1] = cutoff
        return sorted(expanded[window_length].values())

    def commit(self, prefix: bytes) -> None:
        """Advance the window past `prefix`, and discard the paths that disagree with it."""
        prefix_length = len(prefix)
        remaining = [
            advanced
            for node in self._open_nodes + self._dominated_nodes
            for advanced in self._advance_past_prefix(node, prefix)
        ]
        self._expanded = [
            {
                state: (cost, path[prefix_length:], state)
                for cost, path, state in closed.values()
                if path.startswith(prefix)
            }
            for closed in self._expanded[prefix_length:]
        ]
        del self._cost_rows[:prefix_length], self._cutoffs[:prefix_length]
        self._open_nodes, self._dominated_nodes = [], []
        for node in remaining:
            (
                self._dominated_nodes
                if node[2] in self._expanded[len(node[1])]
                else self._open_nodes
            ).append(node)
        heapify(self._open_nodes)

    def _advance_past_prefix(self, node: Node, prefix: bytes) -> Iterator[Node]:
        """Yield the continuations of `node` that agree with `prefix`, with the prefix removed.

        A shorter node is expanded along the prefix, which does not fix the label of an open act.
        """
        cost, path, state = node
        position = len(path)
        if cost > self._cutoffs[position]:
            return
        if path.startswith(prefix):
            yield cost, path[len(prefix) :], state
        elif prefix.startswith(path):
            row = self._cost_rows[position][state[1]]
            for column, move_cost, decision, successor in self._grammar.get_moves(state):
                if decision[0] == prefix[position]:
                    total = cost + move_cost + row[column]
                    yield from self._advance_past_prefix(
                        (total, path + decision, successor), prefix
                    )

"""Plain data: one training step as ops on shapes."""

from explorer.graph.graph import Arg, Graph, Input, Node, Operand, Parameter, Symbol, Value

__all__ = ["Arg", "Graph", "Input", "Node", "Operand", "Parameter", "Symbol", "Value"]

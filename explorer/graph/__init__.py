"""Plain data: one training step as ops on shapes."""

from explorer.graph.graph import Arg, Call, Graph, Input, Node, Operand, Parameter, Symbol, Value

__all__ = ["Arg", "Call", "Graph", "Input", "Node", "Operand", "Parameter", "Symbol", "Value"]

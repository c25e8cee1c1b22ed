"""The program that one rank runs: how a solution is lowered to it, and how long it takes."""

"""From torch and transformers to a `Graph`. Every private torch import that tracing needs is in this folder."""

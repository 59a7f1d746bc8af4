"""From a `Norm` to nodes. Exports, rewrites and function bodies all come from here."""

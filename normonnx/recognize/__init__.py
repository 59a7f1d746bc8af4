"""From nodes to a `Norm`, by what they compute and not by how they are arranged."""

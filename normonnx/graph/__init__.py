"""Models on disk and in memory: lossless loading and saving, constants, shapes, edits."""

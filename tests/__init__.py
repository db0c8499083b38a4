"""A package, so that no installed folder of this name is imported in its place."""

"""The schema of a mixed table, and the design of covariates, as a file holds them."""

from numpyro_ibp.data.columns import Type
from numpyro_ibp.data.covariates import Design
from numpyro_ibp.data.kinds import Variable
from numpyro_ibp.data.schema import Schema, View
from numpyro_ibp.data.tables import Labels
from numpyro_ibp.results.archive import Record
from numpyro_ibp.results.labels import read_labels, read_values, write_labels, write_values


def write_tables(labels: Labels) -> dict[str, object]:
    def variable(x: Variable) -> list[object]:
        dtype, whole, categories, ordered = x.type
        return [x.kind, write_values(x.levels), dtype, whole, write_values(categories), ordered]

    def view(x: View) -> dict[str, object]:
        own = {"name": write_values([x.name]), "variables": list(map(variable, x.variables))}
        return own | write_labels(x.labels)[0]

    found: dict[str, object] = {}
    if schema := labels.schema:
        found["schema"] = {"views": list(map(view, schema.views)), "cells": schema.cells}
    if design := labels.design:
        own = {"levels": list(map(write_values, design.levels)), "mean": design.mean}
        found["design"] = own | {"whitener": design.whitener} | write_labels(design.labels)[0]
    return found


def read_tables(content: Record) -> Labels:
    """All of a fit's labels."""

    def variable(x: list) -> Variable:
        return Variable(x[0], read_values(x[1]), Type(x[2], x[3], read_values(x[4]), x[5]))

    def view(x: Record) -> View:
        name = (read_values(x["name"]) or [None])[0]
        return View(name, read_labels(x), list(map(variable, x["variables"])))  # type: ignore[arg-type]

    labels = read_labels(content)
    if x := content.get("schema"):
        labels = labels._replace(schema=Schema(list(map(view, x["views"])), x["cells"]))
    if x := content.get("design"):
        levels = list(map(read_values, x["levels"]))
        labels = labels._replace(design=Design(read_labels(x), levels, x["mean"], x["whitener"]))
    return labels

"""A mixed table's schema, covariates' design and a network's weights, as a file holds them."""

import numpy as np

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
        held = [dtype, whole, write_values(categories), ordered]
        return [x.kind, write_values(x.levels), *held, *map(write_values, filter(None, [x.codes]))]

    def view(x: View) -> dict[str, object]:
        own = {"name": write_values([x.name]), "variables": list(map(variable, x.variables))}
        return own | write_labels(x.labels)

    found: dict[str, object] = {"link_weights": labels.weights}
    if schema := labels.schema:
        aside = {"set_aside": schema.set_aside} if schema.set_aside.size else {}
        found["schema"] = {"views": list(map(view, schema.views)), "cells": schema.cells} | aside
    if design := labels.design:
        own = {"levels": list(map(write_values, design.levels)), "mean": design.mean}
        found["design"] = own | {"whitener": design.whitener} | write_labels(design.labels)
    return found


def read_tables(content: Record) -> Labels:
    """All of a fit's labels."""

    def variable(x: list) -> Variable:
        held = Type(x[2], x[3], read_values(x[4]), x[5])
        return Variable(x[0], read_values(x[1]), held, *map(read_values, x[6:]))  # type: ignore[arg-type]

    def view(x: Record) -> View:
        name = (read_values(x["name"]) or [None])[0]
        return View(name, read_labels(x), list(map(variable, x["variables"])))  # type: ignore[arg-type]

    labels = read_labels(content)._replace(weights=content.get("link_weights"))
    if x := content.get("schema"):
        aside = x.get("set_aside", np.zeros((2, 0), int))
        labels = labels._replace(schema=Schema(list(map(view, x["views"])), x["cells"], aside))
    if x := content.get("design"):
        levels = list(map(read_values, x["levels"]))
        labels = labels._replace(design=Design(read_labels(x), levels, x["mean"], x["whitener"]))
    return labels

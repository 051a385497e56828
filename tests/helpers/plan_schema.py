"""The published JSON Schema, and a small plan that uses most of it."""

import jsonschema
from plans import FUNCTION, entry, toy
from schema_of_records import plan_schema

SMALL = toy({"m": entry("S(1)>R")}, injections=[{"match": "m", "inner_wrapper": FUNCTION | {"scale": 0.5}}])

VALIDATOR = jsonschema.Draft202012Validator(plan_schema())

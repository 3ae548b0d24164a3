"""Serialization of models. docs/saving.md describes the file format."""

from rkhs_jax.io.api import load, save

__all__ = ["load", "save"]

"""The objects of libraries whose insides count when a function is compared. None of them is imported here.

It is a closed list. A walk through every library's objects misses some changes, and invents others.
"""

import hashlib
import inspect
import re
from pathlib import Path
from typing import Any

from . import source
from .classes import loaded

_SETTINGS = ("model", "base_url", "kwargs")
_ROWS_AT_ONCE = 65536
_TAG_WITH_NAMES = re.compile(r"\{%[-+]?\s*(?:include|extends|import|from)\s([^%]*)")
_QUOTED = re.compile(r"""['"]([^'"]+)['"]""")


def contents_of(value: Any) -> object:
    """Data that stands for a template, a table or instructor's client. None for anything else."""
    if isinstance(value, loaded("jinja2", "Template")):  # It keeps only the code that it was compiled to.
        functions = [value.root_render_func, *value.blocks.values()]
        return (
            [repr(source.compiled(it.__code__)) for it in functions],
            dict(value.globals),
            value.environment,
        )
    if isinstance(value, loaded("jinja2", "Environment")):
        own_filters = _added_to("DEFAULT_FILTERS", value.filters)
        own_globals = _added_to("DEFAULT_NAMESPACE", value.globals)
        return own_filters, own_globals, _dicts_of_templates(value)
    if isinstance(value, loaded("instructor", "Instructor")):  # It keeps its model in a function's closure.
        closure = (
            inspect.getclosurevars(value.create_fn).nonlocals if inspect.isfunction(value.create_fn) else {}
        )
        return closure.get("default_model"), settings_of(value), value.mode.value, value.client
    if isinstance(value, loaded("polars", "Series")):  # polars may be installed without pyarrow.
        # The hash of a category goes by its number alone.
        column = value.cast(str) if str(value.dtype).startswith("Categorical") else value
        return value.name, str(value.dtype), column.implode().hash().item()
    if isinstance(value, loaded("polars", "DataFrame")):
        return value.get_columns()
    if isinstance(value, loaded("datasets", "Dataset")):
        return [hash_of_table(part) for part in value.with_format("arrow").iter(_ROWS_AT_ONCE)]
    # What has no length is a reader, and would be used up.
    if hasattr(type(value), "__arrow_c_stream__") and hasattr(type(value), "__len__"):
        return hash_of_table(value)
    return None


def folders_of(environment: Any) -> list[Path]:
    """Those in which a jinja2 environment looks for templates. Given a template, it gives none."""
    loaders = _loaders_in(getattr(environment, "loader", None))
    return [Path(folder) for loader in loaders for folder in getattr(loader, "searchpath", ())]


def texts_in(template: Any) -> list[str]:
    """Those in a jinja2 template, or in an environment's dicts of templates. Each may name a file."""
    if not isinstance(template, loaded("jinja2", "Template")):
        return [text for templates in _dicts_of_templates(template) for text in templates.values()]
    codes = [it.__code__ for it in (template.root_render_func, *template.blocks.values())]
    return sorted({it for code in codes for it in source.operands_of(code, "LOAD_CONST") if type(it) is str})


def _added_to(defaults: str, table: dict[str, Any]) -> dict[str, Any]:
    built_in = loaded("jinja2.defaults", defaults)
    return {name: it for name, it in table.items() if it is not built_in.get(name)}


def _dicts_of_templates(environment: Any) -> list[Any]:
    loaders = _loaders_in(environment.loader)
    return [it.mapping for it in loaders if isinstance(it, loaded("jinja2", "DictLoader"))]


def _loaders_in(loader: Any) -> list[Any]:
    """A loader of jinja2's, and any that it chooses between, in the order in which they are tried."""
    return [loader, *(it for choice in getattr(loader, "loaders", ()) for it in _loaders_in(choice))]


def templates_named_in(text: str) -> list[str]:
    """The names of the files that a jinja2 template includes, imports or extends."""
    return [name for tag in _TAG_WITH_NAMES.findall(text) for name in _QUOTED.findall(tag)]


def settings_of(value: Any) -> dict[str, Any]:
    """What a client or a model's wrapper shows of whom it asks. A `__getattr__` is not set off."""
    names = (name for name in _SETTINGS if inspect.getattr_static(value, name, None) is not None)
    settings = {name: getattr(value, name) for name in names}
    if "base_url" in settings:
        settings["base_url"] = str(settings["base_url"])
    return settings


def hash_of_table(table: Any) -> str:
    """It takes a column too. How the data is divided into chunks makes no difference."""
    import pyarrow

    table = table if isinstance(table, pyarrow.Table | pyarrow.ChunkedArray) else pyarrow.chunked_array(table)
    table = table if isinstance(table, pyarrow.Table) else pyarrow.table({"": table})
    digest = hashlib.sha256()
    for start in range(0, len(table), _ROWS_AT_ONCE):
        rows = table.slice(start, _ROWS_AT_ONCE).combine_chunks().replace_schema_metadata()
        sink = pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(sink, rows.schema) as writer:
            writer.write_table(rows)
        digest.update(sink.getvalue())
    return digest.hexdigest()

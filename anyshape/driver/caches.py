"""The cache command."""

from typing import Annotated

from typer import Option

from anyshape.driver.flags import Json
from anyshape.driver.output import say, say_json, table
from anyshape.errors import InputError
from anyshape.targets import cache


def show(
    clear: Annotated[bool, Option("--clear", help="Delete every entry first.")] = False, json: Json = False
) -> None:
    """Show the cache of compiled kernels and models, or clear it.

    Example: anyshape cache --clear
    """
    folder = cache.folder()
    try:
        if folder and clear:
            cache.clear(folder)
        usage = cache.usage(folder) if folder else {}
    except OSError as error:
        raise InputError(f"cannot {'clear' if clear else 'read'} the cache in '{folder}': {error.strerror}") from None
    if json:
        say_json({"folder": folder and str(folder), **usage})
    elif folder is None:
        say("the cache is off")
    else:
        rows = [(kind, x["entries"], f"{x['bytes'] / 2**20:.1f}", x["limit"] >> 20) for kind, x in usage.items()]
        say(f"{folder}\n{table(['', 'entries', 'MiB', 'limit'], rows, right='123')}")

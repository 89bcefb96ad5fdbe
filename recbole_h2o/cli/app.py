"""The `recbole-h2o` command. Each subcommand lives in its own module."""

from collections import Counter
from typing import Any

import typer
from typer.core import TyperCommand

from recbole_h2o.cli.console import report_errors
from recbole_h2o.cli.convert import convert
from recbole_h2o.cli.demo import demo
from recbole_h2o.cli.export import export
from recbole_h2o.cli.inspect import inspect
from recbole_h2o.cli.leaderboard import leaderboard
from recbole_h2o.cli.recommend import recommend
from recbole_h2o.cli.refresh import refresh
from recbole_h2o.cli.serve import serve
from recbole_h2o.cli.settings import settings
from recbole_h2o.cli.study import study
from recbole_h2o.cli.tune import tune
from recbole_h2o.errors import UserError
from recbole_h2o.runtime.cgroups import limit_thread_pools
from recbole_h2o.runtime.gc import avoid_full_collections


class _UniqueOptionsCommand(TyperCommand):
    """Rejects a repeated single-value option, of which Click would keep only the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, parameters = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(parameters).items():
            is_idempotent = getattr(parameter, "is_flag", False) and not parameter.secondary_opts
            if count > 1 and not parameter.multiple and not is_idempotent:
                names = "/".join([*parameter.opts, *parameter.secondary_opts])
                raise UserError(f"{names} was given {count} times, but takes one value. Give it once.")
        ctx.meta["arguments"] = list(args)  # `convert` checks where its positional arguments stand.
        return super().parse_args(ctx, args)


# Plain help, because Typer's rich one shows a flag as if it took a value.
app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (
    convert,
    inspect,
    leaderboard,
    study,
    tune,
    recommend,
    export,
    refresh,
    serve,
    settings,
    demo,
):
    app.command(cls=_UniqueOptionsCommand)(command)


@app.callback()
def show_overview() -> None:
    """Learn which graph recommender is best on your data, and use it."""


def main() -> None:
    avoid_full_collections()
    limit_thread_pools()
    with report_errors():
        app()

import pytest
import typer

from recbole_h2o.cli.app import app
from recbole_h2o.errors import UserError

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_every_repeated_option_accumulates_or_is_rejected(name):
    command = COMMANDS[name]
    for option in command.params:
        if option.param_type_name != "option" or (option.is_flag and not option.secondary_opts):
            continue
        first, last = option.opts[0], [*option.opts, *option.secondary_opts][-1]
        arguments = [first, last] if option.is_flag else [first, "1", f"{last}=2"]
        if option.multiple:
            context = command.make_context(name, arguments, resilient_parsing=True)
            assert list(map(str, context.params[option.name])) == ["1", "2"]
        else:
            with pytest.raises(UserError, match=f"{first}.* was given 2 times"):
                command.make_context(name, arguments)


def test_a_repeated_flag_and_a_value_that_equals_an_option_name_are_accepted():
    arguments = ["bundle", "--strict", "--strict", "--k", "3", "--user", "--k"]
    parameters = COMMANDS["recommend"].make_context("recommend", arguments).params
    assert (parameters["strict"], parameters["k"], list(parameters["user"])) == (True, 3, ["--k"])

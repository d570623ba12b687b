import pytest

from fmesh._cli import main


@pytest.fixture
def command(capsys):
    def call(*arguments):
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return call

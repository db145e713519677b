"""Runs the ``rowdelta`` command in this process."""

from rowdelta.cli import main


def output(capsys, *args, code=0):
    assert main([str(arg) for arg in args]) == code
    captured = capsys.readouterr()
    return captured.out + captured.err

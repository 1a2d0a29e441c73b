import ast
import gc

from quorumsgd.system.syntax_tree import syntax_tree


def test_a_collection_that_parses_code_does_not_break_the_parsing_of_a_file(tmp_path):
    def parse(*_):
        ast.parse("1")

    (tmp_path / "long.py").write_text("x = [1, 2]\n" * 2000)
    gc.callbacks.append(parse)
    try:
        assert len(syntax_tree(tmp_path / "long.py").body) == 2000
    finally:
        gc.callbacks.remove(parse)
    assert gc.isenabled()

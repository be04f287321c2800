"""import-linter holds the layers between folders. This holds that no files import one another in a circle."""

import graphlib

import grimp


def test_there_is_no_import_circle_even_for_type_checking():
    graph = grimp.build_graph("rlplug", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "rlplug.interfaces.types" in imports["rlplug.training.loop"]
    graphlib.TopologicalSorter(imports).prepare()  # Raises CycleError, with the circle.

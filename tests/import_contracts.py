"""A contract for `lint-imports`. Its `acyclic_siblings` misses a cycle through an `__init__`."""

from graphlib import CycleError, TopologicalSorter

from importlinter import Contract, ContractCheck, output


class AcyclicModules(Contract):
    """No module imports itself by any chain, lazy and TYPE_CHECKING imports included."""

    def check(self, graph, verbose):
        importers = {name: graph.find_modules_that_directly_import(name) for name in graph.modules}
        try:
            TopologicalSorter(importers).prepare()
        except CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" -> ".join(check.metadata["cycle"]))

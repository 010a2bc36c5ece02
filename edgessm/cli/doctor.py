"""`edgessm doctor`."""

from edgessm.cli import options


def doctor(as_json: options.Json = False) -> None:
    """Show what this machine can build, run and measure, and how to get the rest."""
    from edgessm.report.device import print_diagnosis
    from edgessm.workflows.doctor import doctor

    result = doctor()
    if as_json:
        print(result.model_dump_json())
    else:
        print_diagnosis(result)

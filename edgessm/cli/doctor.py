"""`edgessm doctor`."""

from edgessm.cli import options


def doctor(as_json: options.Json = False) -> None:
    """Show what this machine can build, run and measure, and how to get the rest."""
    from edgessm.harness.deploy.doctor import doctor, print_diagnosis

    options.show(doctor(), as_json, print_diagnosis)

"""`edgessm deploy`."""

from typing import Annotated

from typer import Argument, Option

from edgessm.cli import options


def deploy(
    bundle: options.Bundle,
    host: Annotated[str, Argument(metavar="USER@HOST", help="The device, as ssh names it.")],
    rollback: Annotated[
        bool, Option("--rollback", help="Go back to the release before the live one.")
    ] = False,
    folder: Annotated[
        str | None, Option(help="Where releases are kept there; ~/edgessm-engines/<bundle>.")
    ] = None,
    backends: options.NeededBackends = None,
    ssh: str = options.SSH,
    python: str = options.PYTHON,
    as_json: options.Json = False,
) -> None:
    """Copy a bundle to a device, check it there, and only then make it live."""
    from edgessm.harness.deploy import deploy, print_deployed
    from edgessm.targets.remote import Remote

    result = deploy(
        bundle,
        Remote(host, ssh, python),
        rollback=rollback,
        folder=folder,
        backends=backends or (),
        on_progress=options.show_stage,
    )
    options.show(result, as_json, print_deployed)

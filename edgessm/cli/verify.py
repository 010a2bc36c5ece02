"""`edgessm verify`."""

from edgessm.cli import options


def verify(
    bundle: options.Bundle, backends: options.NeededBackends = None, as_json: options.Json = False
) -> None:
    """Replay a bundle's test vectors on every back end that runs here."""
    from edgessm.report.device import print_verification
    from edgessm.workflows.verify import verify

    result = verify(bundle, backends=backends or ())
    if as_json:
        print(result.model_dump_json())
    else:
        print_verification(result)

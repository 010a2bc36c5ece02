"""`edgessm verify`."""

from edgessm.cli import options


def verify(
    bundle: options.Bundle, backends: options.NeededBackends = None, as_json: options.Json = False
) -> None:
    """Replay a bundle's test vectors on every back end that runs here."""
    from edgessm.harness.deploy import verify
    from edgessm.harness.deploy.report import print_verification

    options.show(verify(bundle, backends=backends or ()), as_json, print_verification)

"""The long-run checks of an export, and its predictions beside what was measured."""

from edgessm.bundle.manifest import Forecast, Outlook
from edgessm.report.console import print_table, say
from edgessm.report.tables import percent

MOST_ROWS = 8  # unless asked for in full


def print_outlook(outlook: Outlook, in_full: bool) -> None:
    forecasts = list(outlook.forecasts)
    if not in_full and len(forecasts) > MOST_ROWS:
        worst = sorted(forecasts, key=lambda f: (f.unit != "share", -f.at_horizon))[:MOST_ROWS]
        forecasts = [forecast for forecast in forecasts if forecast in worst]
    if forecasts:
        say("")
        header = ["error of", "after", "measured", "predicted", f"at {outlook.horizon:,}"]
        print_table(header, map(forecast_row, forecasts))

    risks = [finding for finding in outlook.findings if not finding.passed]
    passed = f"{len(outlook.findings) - len(risks)} of {len(outlook.findings)}"
    say(f"\nFor sessions of {outlook.horizon:,} events, {passed} checks pass.")
    if in_full:
        rows = [
            (f.layer, f.check, "ok" if f.passed else "RISK", f.detail) for f in outlook.findings
        ]
        print_table(["layer", "check", "verdict", "because"], rows)
    for check in dict.fromkeys(risk.check for risk in risks):
        first, *others = (risk for risk in risks if risk.check == check)
        more = f" and {len(others)} more" if others else ""
        say(f"Risk of {check} in {first.layer}{more}: {first.detail}. {first.remedy}")


def forecast_row(forecast: Forecast) -> list[str]:
    errors = (forecast.measured, forecast.predicted, forecast.at_horizon)
    shown = [percent(x) if forecast.unit == "share" else f"{x * 360:.2g}°" for x in errors]
    return [forecast.layer, f"{forecast.events:,}", *shown]

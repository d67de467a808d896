import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from rollbackd.errors import UsageError
from rollbackd_operator.keys import completed, load_keys
from rollbackd_operator.main import main
from tests.operator_unit.world import ApiServer


async def test_operators_that_start_together_or_later_all_use_the_same_keys():
    async with ApiServer().kube() as kube:
        first, second = await asyncio.gather(load_keys(kube, "team", "a"), load_keys(kube, "team", "a"))
        assert first == second == await load_keys(kube, "team", "a")


@pytest.mark.parametrize(("host", "days"), [("another.svc", 0), ("a.svc", 3400)])
def test_a_certificate_that_no_longer_serves_is_replaced_but_never_the_signing_key(host, days):
    now = datetime.now(UTC)
    old = completed({}, "a.svc", now)
    new = completed(old, host, now + timedelta(days=days))
    assert new["tls.crt"] != old["tls.crt"]
    assert new["signing.key"] == old["signing.key"]


def test_outside_its_chart_the_operator_says_what_is_missing(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(UsageError, match="ROLLBACKD_OPERATOR_IMAGE"):
        main()
    for name in ("NAMESPACE", "NAME", "IMAGE"):
        monkeypatch.setenv(f"ROLLBACKD_OPERATOR_{name}", "a")
    with pytest.raises(UsageError, match="not in a pod"):
        main()

"""Starts the operator and wires its parts together."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import aiohttp
from aiohttp import web

from rollbackd.protocol.signing import Signer
from rollbackd_operator.admission.webhook import Webhook
from rollbackd_operator.agents.commands import Commands
from rollbackd_operator.agents.links import Links
from rollbackd_operator.agents.reconcile import Agents
from rollbackd_operator.agents.rollbacks import Rollbacks
from rollbackd_operator.injection import INJECTED_LABEL
from rollbackd_operator.keys import CaBundle, Keys, load_keys
from rollbackd_operator.kube.client import Kube, connect
from rollbackd_operator.kube.mirror import Mirror
from rollbackd_operator.kube.objects import AGENT_STATES, PODS, POLICIES, ROLLBACKS, WEBHOOKS, Key
from rollbackd_operator.kube.workers import Reconcile, Workers
from rollbackd_operator.settings import Settings, load_settings

log = logging.getLogger(__name__)


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    settings = load_settings()
    with suppress(asyncio.CancelledError):
        asyncio.run(_run(settings))


async def _run(settings: Settings) -> None:
    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    # Every sidecar has a call open at all times, so connections have no limit.
    async with connect() as kube, aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        keys = await load_keys(kube, settings.namespace, settings.name)
        signer = Signer(keys.seed)
        # A task that dies takes the group and the process with it, and the kubelet starts a whole one.
        async with asyncio.TaskGroup() as tasks:
            ca_bundle = _start_ca_bundle(kube, keys, settings, tasks)
            start_agents(kube, Commands(session, signer), settings, tasks)
            webhook = Webhook(kube, settings, signer.public_key).application()
            async with _serving(webhook, keys, settings.webhook_port, ca_bundle.is_in_place):
                log.info("serving the webhook on port %d", settings.webhook_port)
                await asyncio.Future()


def _start_ca_bundle(kube: Kube, keys: Keys, settings: Settings, tasks: asyncio.TaskGroup) -> CaBundle:
    configurations = Mirror(kube, WEBHOOKS, fieldSelector=f"metadata.name={settings.name}")
    ca_bundle = CaBundle(kube, configurations, keys)
    configurations.on_change(Workers("caBundle", ca_bundle.reconcile, tasks).wake)
    tasks.create_task(configurations.run(), name="watch the webhook's configuration")
    return ca_bundle


def start_agents(kube: Kube, commands: Commands, settings: Settings, tasks: asyncio.TaskGroup) -> None:
    pods = Mirror(kube, PODS, labelSelector=f"{INJECTED_LABEL}=true")
    policies, states, rollbacks = Mirror(kube, POLICIES), Mirror(kube, AGENT_STATES), Mirror(kube, ROLLBACKS)
    mirrors = [pods, policies, states, rollbacks]
    links = Links(pods, commands, tasks)
    agents = Workers("agent", _when_current(mirrors, Agents(kube, links, states, policies, settings).reconcile), tasks)
    carry_out = _when_current(mirrors, Rollbacks(kube, commands, links, states, rollbacks).reconcile)

    def wake_namespace(policy: Key) -> None:
        for agent in links.agents_in(policy[0]):
            agents.wake(agent)

    links.on_change(agents.wake)
    states.on_change(agents.wake)
    policies.on_change(wake_namespace)
    rollbacks.on_change(Workers("rollback", carry_out, tasks).wake)
    for mirror in mirrors:
        tasks.create_task(mirror.run(), name=f"watch {mirror.resource.plural}")


def _when_current(mirrors: list[Mirror], reconcile: Reconcile) -> Reconcile:
    """An object that is missing from a mirror is gone only if that mirror is current."""

    async def gated(key: Key) -> float | None:
        for mirror in mirrors:
            await mirror.current.wait()
        return await reconcile(key)

    return gated


@asynccontextmanager
async def _serving(
    application: web.Application, keys: Keys, port: int, ready: Callable[[], bool]
) -> AsyncIterator[None]:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def readyz(_: web.Request) -> web.Response:
        return web.Response(text="ok") if ready() else web.Response(status=503, text="caBundle is not patched yet")

    application.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz)])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=2)
    await runner.setup()
    try:
        await web.TCPSite(runner, port=port, ssl_context=keys.tls_context()).start()
        yield
    finally:
        await runner.cleanup()

"""The policy as pydantic-settings reads it from `ROLLBACKD_*`."""

from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from rollbackd.policy.model import Policy


class Settings(BaseSettings, Policy):
    """A policy that variables such as `ROLLBACKD_CHECKPOINT__CONFIRM_AFTER` override."""

    # Two underscores, because Kubernetes sets ROLLBACKD_STORE_PORT for a Service called rollbackd-store.
    model_config = SettingsConfigDict(env_prefix="ROLLBACKD_", env_nested_delimiter="__", env_prefix_target="all")

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings

"""`publish`: a base bundle and deltas, written while training."""

from pydantic import Field

from jagline.configs.section import Section


class PublishConfig(Section):
    to: str | None = Field(None, description="The folder that receives a base bundle and then deltas.")
    every_steps: int = Field(1000, ge=1, description="Steps between deltas.")

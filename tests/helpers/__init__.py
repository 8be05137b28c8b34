"""Builders, fakes and assertions that several test modules share."""

import pytest

pytest.register_assert_rewrite("helpers.encoders", "helpers.polling", "helpers.service")

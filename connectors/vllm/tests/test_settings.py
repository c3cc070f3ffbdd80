import pytest

from kvrelay_vllm.credentials import Credentials
from kvrelay_vllm.errors import SetupError
from kvrelay_vllm.settings import read_settings


@pytest.mark.parametrize(
    ("url", "expected_url", "credentials"),
    [
        (" REDIS://host/\r\n", "redis://host:6379", Credentials()),
        ("redis://:p%40ss%2F@host:1/2/", "redis://host:1/2", Credentials("", "p@ss/")),
        ("rediss://me:a:b@c@one, [::1]:7", "rediss://one:6379,[::1]:7", Credentials("me", "a:b@c")),
        (
            "redis+sentinel://:pw@s1,s2:5/main/3",
            "redis+sentinel://s1:26379,s2:5/main/3",
            Credentials("", "pw"),
        ),
    ],
)
def test_url_is_parsed_and_printed_without_credentials(url, expected_url, credentials):
    settings = read_settings({"store": url}, {})
    assert (str(settings), settings.credentials) == (expected_url, credentials)


def test_sentinel_credentials_are_separate():
    settings = read_settings(
        {"store": "redis+sentinel://s/m?sentinel_username=u&sentinel_password=s3cret"}, {}
    )
    assert (settings.credentials, settings.sentinel_credentials) == (
        Credentials(),
        Credentials("u", "s3cret"),
    )
    assert "s3cret" not in repr(settings)


def test_missing_settings_are_read_from_the_environment(tmp_path):
    (tmp_path / "password").write_bytes(b"\xef\xbb\xbf two words \r\n")
    environ = {
        "KVRELAY_STORE": "redis://other",
        "KVRELAY_STORE_TTL": "1h1.5m20ms",
        "KVRELAY_STORE_PASSWORD_FILE": str(tmp_path / "password"),
    }
    settings = read_settings({"store": "redis://me@host"}, environ)
    assert (str(settings), settings.ttl_ms) == ("redis://host:6379", 3_690_020)
    assert settings.credentials.get_credentials() == ("me", " two words ")


@pytest.mark.parametrize(
    ("extra_config", "expected_message"),
    [
        ({"store": ""}, "no store is set"),
        ({"store": "memory"}, "must start with redis://"),
        ({"store": "redis://:s3cret/x@host"}, "percent-encode"),
        ({"store": "redis://:s3cret#@host"}, "percent-encode"),
        ({"store": "redis://:s3cret%@host"}, "percent-encode"),
        ({"store": "redis://me:s3cret"}, "invalid host or port"),
        ({"store": "redis://host:65536"}, "invalid host or port"),
        ({"store": "redis://host,"}, "invalid host or port"),
        ({"store": "redis://s3cret@host"}, "no password"),
        ({"store": "redis://host/s3cret"}, "not a database number"),
        ({"store": "redis://host?password=s3cret"}, "unknown parameter"),
        ({"store": "redis+sentinel://host"}, "master's name"),
        ({"store_ttl": "1h"}, "the settings are store, store-ttl"),
        ({"store-ttl": 60}, "such as 1h"),
        ({"store-ttl": 0}, "such as 1h"),
        ({"store-ttl": "0s"}, "at least 1ms"),
        ({"store-ca": __file__}, "needs TLS"),
        ({"store": "rediss://host", "store-ca": __file__}, "contains no certificate"),
        ({"store": "rediss://host", "store-cert": __file__}, "both store-cert and store-key"),
        ({"store": "rediss://host", "store-key": __file__}, "both store-cert and store-key"),
        ({"store-cert": __file__, "store-key": __file__}, "store-cert needs TLS"),
        ({"store": "rediss://host", "store-cert": __file__, "store-key": "absent"}, "store-key: .*No such"),
        ({"store": "rediss://host", "store-cert": __file__, "store-key": __file__}, "must be a PEM"),
        ({"store-password-file": "/dev/null"}, "is empty"),
        ({"store-password-file": "absent"}, "No such file"),
        ({"store": "redis://:s3cret@host", "store-password-file": __file__}, "keep one"),
    ],
)
def test_invalid_settings_raise_errors_without_the_password(extra_config, expected_message):
    with pytest.raises(SetupError, match=expected_message) as raised:
        read_settings({"store": "redis://host"} | extra_config, {})
    assert "s3cret" not in str(raised.value)

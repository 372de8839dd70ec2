"""Registry logins and certificates."""

import os
import ssl
import subprocess

import pytest

from orchestrator.images import registry as registry_client
from orchestrator.images.credentials import RegistryCredentials, find_credentials
from orchestrator.images.errors import ImageError
from orchestrator.images.reference import parse_reference
from tests.support.image_cache import ImageCacheHarness
from tests.support.registry import PASSWORD, TOKEN, USER, RegistryProxy


def write_credentials(directory, text):
    (directory / ".credentials").write_text(text, newline="")
    return {"HOME": str(directory), "ENROOT_CONFIG_PATH": str(directory), "PATH": os.defpath, "KEY": "a$b"}


@pytest.mark.parametrize(
    ("machine", "password", "expected"),
    [
        ("auth.docker.io", "plain$text # a comment", "plain$text"),
        ("Registry-1.Docker.io", "$KEY", "a$b"),
        ("docker.io", "${KEY} # a comment", "a$b"),
        ("docker.io", """$(echo '"to ken"' | tr -d '" ')""", "token"),
        ("docker.io", "$(cat; echo read-nothing)", "read-nothing"),
    ],
)
def test_each_form_of_an_enroot_login_is_read(tmp_path, machine, password, expected):
    other = f"machine nvcr.io login $oauthtoken password $(touch {tmp_path}/ran)"
    env = write_credentials(tmp_path, f"\ufeff{other}\r\nmachine {machine} login me password {password}\r\n")
    assert find_credentials(parse_reference("nginx:1"), env) == RegistryCredentials("me", expected)
    assert find_credentials(parse_reference("ghcr.io/team/image:1"), env) is None
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("password", "expected"),
    [("$UNSET", "expands to an empty string"), ("$(echo planted; exit 3)", "status 3"), ("$(planted", "status 2")],
)
def test_a_password_that_cannot_be_expanded_names_its_line(tmp_path, password, expected):
    env = write_credentials(tmp_path, f"# mine\nmachine docker.io login me password {password}\n")
    with pytest.raises(ImageError, match=rf"\.credentials:2: .*{expected}") as failure:
        find_credentials(parse_reference("nginx:1"), env)
    assert "planted" not in str(failure.value).replace(str(tmp_path), "")


def test_enroots_curl_has_the_login_for_a_token_server_on_another_host(tmp_path, proxy):
    cache = ImageCacheHarness(tmp_path, "none")
    cache.configure(runtime="pyxis")
    proxy.requires_token, proxy.token_host = True, "localhost"
    cache.env |= write_credentials(tmp_path, f"machine 127.0.0.1 login {USER} password $(echo {PASSWORD})")
    # enroot expands the passwords in the file, and asks for a token with curl.
    cache.install_shim(
        "enroot",
        f"""sed "s/[$].*/$SLURMSERVE_REGISTRY_PASSWORD/" $ENROOT_CONFIG_PATH/.credentials >{tmp_path}/netrc
curl -s --netrc-file {tmp_path}/netrc -o {tmp_path}/token {proxy.address.replace("127.0.0.1", "localhost")}/token
exit 1""",
    )
    with pytest.raises(ImageError, match="importing failed"):
        cache.prepare_image(proxy.shell)
    assert TOKEN in (tmp_path / "token").read_text()


@pytest.mark.parametrize("source", ["system", "SSL_CERT_FILE", "CURL_CA_BUNDLE"])
def test_a_registry_with_the_sites_own_ca_is_trusted(tmp_path, registry, monkeypatch, source):
    certificate, key = tmp_path / "ca.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=site"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*request.split(), *options], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    monkeypatch.setattr(registry_client, "is_plain_http", lambda *_: False)
    proxy = RegistryProxy(registry, tls=context)
    reference, env = parse_reference(f"{proxy.address}/test/shell:1"), {"HOME": str(tmp_path)}
    try:
        with pytest.raises(ImageError, match="CERTIFICATE_VERIFY_FAILED"):
            registry_client.resolve_reference(reference, os.uname().machine, env, None)
        if source == "system":
            monkeypatch.setattr(registry_client, "SYSTEM_CA_BUNDLES", (str(certificate),))
        else:
            env[source] = str(certificate)
        assert registry_client.resolve_reference(reference, os.uname().machine, env, None).digest == registry.shell
    finally:
        proxy.close()

import { Card, Note } from "../components/basics.js";
import { useTitle } from "../lib/hooks.js";
import { html } from "../lib/html.js";
import { signIn } from "../lib/session.js";

export function SignInPage({ problem }) {
  useTitle("Sign in");
  const handleSubmit = (event) => {
    event.preventDefault();
    signIn(new FormData(event.target).get("token"));
  };
  return html`
    <${Card} title="This page needs a token" class="login">
      <p>Run <code>slurmserve ui</code>, and open the address that it prints or paste it here. A token works too.</p>
      <form onSubmit=${handleSubmit}>
        <input
          name="token"
          type="password"
          required
          autocomplete="off"
          placeholder="Address or token"
          aria-label="Token"
        />
        <button class="primary">Sign in</button>
      </form>
      ${problem && html`<${Note} tone="error">${problem}<//>`}
    <//>
  `;
}

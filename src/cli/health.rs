//! `hayase health`: asks a broker whether it is ready, for an image that has no other HTTP client.

use std::io::Write;
use std::time::Duration;

use super::Failure;
use super::output::with_output;
use crate::config::CONTAINER_HTTP_ADDRESS;

const TIMEOUT: Duration = Duration::from_secs(5);

/// Exit with 0 if a broker's /readyz says that it is ready
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hayase health
  hayase health --http h1:9404")]
pub(super) struct Args {
    /// The broker's --http address
    #[arg(long, value_name = "HOST:PORT", env = "HAYASE_HTTP_ADDRESS", default_value = CONTAINER_HTTP_ADDRESS)]
    http: String,
}

pub(super) fn run(Args { http }: Args) -> Result<(), Failure> {
    // As the broker's setting, an empty host means every interface.
    let host = if http.starts_with(':') {
        "127.0.0.1"
    } else {
        ""
    };
    let request = ureq::get(format!("http://{host}{http}/readyz")).config();
    let request = request.proxy(None).http_status_as_error(false);
    let no_answer = |error| Failure::new(format!("no answer from {http}: {error}"));
    let mut response = (request.timeout_global(Some(TIMEOUT)).build().call()).map_err(no_answer)?;
    let reason = response.body_mut().read_to_string().map_err(no_answer)?;
    match response.status().as_u16() {
        200 => with_output(|out| Ok(writeln!(out, "ready")?)),
        code => Err(Failure::new(format!(
            "{http} answers {code}: {}",
            reason.trim()
        ))),
    }
}

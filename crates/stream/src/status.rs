//! What a command's error stream says at the end.

use ferrolet_backend::Result;
use serde_json::json;

/// From this version on the error stream carries a `metav1.Status`. Before, it is text, and only for a failure.
const FIRST_VERSION_WITH_STATUS: u8 = 4;

pub(crate) fn report(outcome: &Result<i32>, version: u8) -> String {
    let status = match outcome {
        Ok(0) => json!({ "metadata": {}, "status": "Success" }),
        Ok(code) => json!({
            "metadata": {},
            "status": "Failure",
            "message": format!("command terminated with non-zero exit code: {code}"),
            "reason": "NonZeroExitCode",
            // client-go reads the code as one byte, and takes anything else for a broken protocol.
            "details": { "causes": [{ "reason": "ExitCode", "message": u8::try_from(*code).unwrap_or(255).to_string() }] },
        }),
        Err(error) => json!({
            "metadata": {},
            "status": "Failure",
            "message": format!("Internal error occurred: {error}"),
            "reason": "InternalError",
            "code": 500,
        }),
    };
    if version >= FIRST_VERSION_WITH_STATUS {
        status.to_string()
    } else {
        status["message"].as_str().unwrap_or_default().to_owned()
    }
}

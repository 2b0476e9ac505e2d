//! The bundled command as `cargo jobs`. In most shells a bare `jobs` is the shell's own command.

fn main() -> std::process::ExitCode {
    jobs::internal::bundled_main()
}

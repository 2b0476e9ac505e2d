//! The bundled `jobs` command.

fn main() -> std::process::ExitCode {
    jobs::internal::bundled_main()
}

find_package(benchmark REQUIRED)
add_executable(codec_bench codec_bench.cc)
target_link_libraries(codec_bench PRIVATE gradwire::compression benchmark::benchmark PkgConfig::hwy)

add_executable(codec_speed codec_speed.cc)
target_link_libraries(codec_speed PRIVATE gradwire::compression)

add_executable(delay_line delay_line.cc)
target_link_libraries(delay_line PRIVATE gradwire::base CLI11::CLI11)

add_executable(load load.cc)
target_link_libraries(load PRIVATE gradwire::worker CLI11::CLI11 nlohmann_json::nlohmann_json)

add_executable(gpu_speed gpu_speed.cc)
target_link_libraries(gpu_speed PRIVATE gradwire::cuda)

cmake_minimum_required(VERSION 3.25)
project(fit LANGUAGES CXX)

find_package(sparsekv 0.1 REQUIRED)

add_executable(fit fit.cc)
# sparsekv::engine is enough for a program that uses no servers.
target_link_libraries(fit PRIVATE sparsekv::rpc)
